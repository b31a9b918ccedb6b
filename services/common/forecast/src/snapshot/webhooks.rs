//! The admission webhooks that a drain cannot do without.
//!
//! A webhook is kept if it fails closed, is served by a Service in the cluster, and intercepts a request that a drain
//! depends on. Evicting the last pod of such a webhook can stop the drain.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhook,
    ValidatingWebhookConfiguration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use offramp::ObjectRef;
use offramp_disruption::{Labels, selector};
use offramp_kinds::reference;
use serde::Serialize;

use super::{Pod, Snapshot, bytes_of};

/// The operation and resource of each request that a drain depends on, and what to call it.
const NEEDED_REQUESTS: [(&str, &str, &str); 4] = [
    ("CREATE", "pods", "new pods"),
    ("CREATE", "pods/eviction", "evictions"),
    ("DELETE", "pods", "the deletion of pods"),
    NODE_UPDATES,
];
const NODE_UPDATES: (&str, &str, &str) = ("UPDATE", "nodes", "changes to Nodes");

/// It runs in the cluster, and while it is down the API server refuses something that a drain needs.
#[derive(Serialize)]
pub(crate) struct Webhook {
    pub configuration: ObjectRef,
    pub name: String,
    pub service: ObjectRef,
    /// For people: what the API server refuses while the webhook is down.
    pub refused_requests: &'static str,
    namespaces: Selector,
    pods: Selector,
}

impl Snapshot {
    pub fn add_validating_webhooks(&mut self, configuration: ValidatingWebhookConfiguration) {
        let object = reference(&configuration);
        for hook in configuration.webhooks.into_iter().flatten() {
            self.add_webhook(&object, hook);
        }
    }

    pub fn add_mutating_webhooks(&mut self, configuration: MutatingWebhookConfiguration) {
        let object = reference(&configuration);
        for hook in configuration.webhooks.into_iter().flatten() {
            // The two kinds are separate types, but have the same fields as far as a forecast reads them.
            let alike = ValidatingWebhook {
                name: hook.name,
                failure_policy: hook.failure_policy,
                client_config: hook.client_config,
                rules: hook.rules,
                namespace_selector: hook.namespace_selector,
                object_selector: hook.object_selector,
                ..ValidatingWebhook::default()
            };
            self.add_webhook(&object, alike);
        }
    }

    fn add_webhook(&mut self, configuration: &ObjectRef, hook: ValidatingWebhook) {
        if hook.failure_policy.as_deref() == Some("Ignore") {
            return;
        }
        let is_intercepted = |(operation, resource, _): &(&str, &str, &str)| {
            let mut rules = hook.rules.iter().flatten();
            rules.any(|rule| covers(rule, operation, resource))
        };
        // A namespace selector may spare every pod that moves, but it never spares a Node. So if nothing else narrows
        // the webhook, changes to Nodes are what it is sure to refuse.
        let selects_every_object = hook
            .object_selector
            .as_ref()
            .is_none_or(|it| *it == LabelSelector::default());
        let intercepted = if selects_every_object && is_intercepted(&NODE_UPDATES) {
            Some(NODE_UPDATES)
        } else {
            NEEDED_REQUESTS.into_iter().find(is_intercepted)
        };
        let (Some(service), Some((_, resource, refused_requests))) =
            (hook.client_config.service, intercepted)
        else {
            return;
        };
        // A Node has no namespace, so its selectors say nothing about which pods are affected.
        let of_pods = |labels: Option<_>| {
            selector::from_object(labels.as_ref().filter(|_| resource != "nodes"))
                .unwrap_or_default()
        };
        let webhook = Webhook {
            configuration: configuration.clone(),
            name: hook.name,
            service: ObjectRef::new("Service", service.namespace, service.name),
            refused_requests,
            namespaces: of_pods(hook.namespace_selector),
            pods: of_pods(hook.object_selector),
        };
        self.bytes += bytes_of(&webhook);
        self.webhooks.push(webhook);
    }

    /// Whether the pod's move would be refused while the webhook is down.
    pub(crate) fn intercepts(&self, webhook: usize, pod: &Pod) -> bool {
        let webhook = &self.webhooks[webhook];
        let identity = &self.identities[pod.identity];
        let namespace = self.namespace_labels.get(&identity.namespace);
        webhook.pods.matches(&identity.labels)
            && webhook
                .namespaces
                .matches(namespace.unwrap_or(&Labels::new()))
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
    // A rule can be limited to namespaced objects, such as pods, or to cluster-wide ones, such as Nodes.
    let scope_that_excludes_it = if resource == "nodes" {
        "Namespaced"
    } else {
        "Cluster"
    };
    let is_in_scope = rule.scope.as_deref() != Some(scope_that_excludes_it);
    names_resource
        && is_in_scope
        && lists(&rule.api_groups, "")
        && lists(&rule.operations, operation)
}
