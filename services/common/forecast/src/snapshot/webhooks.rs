//! The admission webhooks that a drain cannot do without.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhookConfiguration,
    WebhookClientConfig,
};
use offramp::ObjectRef;
use offramp_kinds::reference;
use serde::Serialize;

use super::{Snapshot, bytes_of};

/// The operation and resource of each request that a drain depends on, and what to call it.
const NEEDED_REQUESTS: [(&str, &str, &str); 4] = [
    ("CREATE", "pods", "new pods"),
    ("CREATE", "pods/eviction", "evictions"),
    ("DELETE", "pods", "the deletion of pods"),
    ("UPDATE", "nodes", "changes to Nodes"),
];

/// It runs in the cluster, and while it is down the API server refuses something that a drain needs.
#[derive(Serialize)]
pub(crate) struct Webhook {
    pub configuration: ObjectRef,
    pub name: String,
    pub service: ObjectRef,
    pub intercepts: &'static str,
}

impl Snapshot {
    pub fn add_validating_webhooks(&mut self, configuration: ValidatingWebhookConfiguration) {
        let object = reference(&configuration);
        for hook in configuration.webhooks.into_iter().flatten() {
            self.add_webhook(
                &object,
                hook.name,
                hook.failure_policy,
                hook.client_config,
                hook.rules,
            );
        }
    }

    pub fn add_mutating_webhooks(&mut self, configuration: MutatingWebhookConfiguration) {
        let object = reference(&configuration);
        for hook in configuration.webhooks.into_iter().flatten() {
            self.add_webhook(
                &object,
                hook.name,
                hook.failure_policy,
                hook.client_config,
                hook.rules,
            );
        }
    }

    fn add_webhook(
        &mut self,
        configuration: &ObjectRef,
        name: String,
        failure_policy: Option<String>,
        client: WebhookClientConfig,
        rules: Option<Vec<RuleWithOperations>>,
    ) {
        if failure_policy.as_deref() == Some("Ignore") {
            return;
        }
        let intercepted = NEEDED_REQUESTS
            .into_iter()
            .find(|(operation, resource, _)| {
                rules
                    .iter()
                    .flatten()
                    .any(|rule| covers(rule, operation, resource))
            });
        let (Some(service), Some((_, _, intercepts))) = (client.service, intercepted) else {
            return;
        };
        let webhook = Webhook {
            configuration: configuration.clone(),
            name,
            service: ObjectRef::new("Service", service.namespace, service.name),
            intercepts,
        };
        self.bytes += bytes_of(&webhook);
        self.webhooks.push(webhook);
    }
}

fn covers(rule: &RuleWithOperations, operation: &str, resource: &str) -> bool {
    let is = |pattern: &str, wanted: &str| pattern == "*" || pattern == wanted;
    let lists =
        |patterns: &Option<Vec<String>>, wanted| patterns.iter().flatten().any(|it| is(it, wanted));
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let names_resource = rule.resources.iter().flatten().any(|pattern| {
        let (first, second) = pattern.split_once('/').unwrap_or((pattern, ""));
        is(first, resource) && is(second, subresource)
    });
    names_resource && lists(&rule.api_groups, "") && lists(&rule.operations, operation)
}
