//! Which requests an admission webhook is asked about, and what gets a request past one that cannot be reached.

use std::collections::BTreeMap;

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use offramp::ObjectRef;
use offramp_kinds::kubectl;
use serde_json::json;

/// Whether the rule is about a request of this operation, API group, resource and subresource. Its scope is not read.
pub fn covers(rule: &RuleWithOperations, request: (&str, &str, &str, &str)) -> bool {
    let (operation, group, resource, subresource) = request;
    let is = |pattern: &str, wanted: &str| pattern == "*" || pattern == wanted;
    let lists =
        |patterns: &Option<Vec<String>>, wanted| patterns.iter().flatten().any(|it| is(it, wanted));
    let names_resource = rule.resources.iter().flatten().any(|pattern| {
        let (first, second) = pattern.split_once('/').unwrap_or((pattern, ""));
        is(first, resource) && is(second, subresource)
    });
    names_resource
        && lists(&rule.api_groups, group)
        && lists(&rule.api_versions, "v1")
        && lists(&rule.operations, operation)
}

/// A webhook that fails closed, and cannot be reached.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DownWebhook {
    pub name: String,
    /// The webhook configurations that have it. Empty if they are not known.
    pub configurations: Vec<ObjectRef>,
    /// None if it is called by URL.
    pub service: Option<ObjectRef>,
    /// Other webhooks that would refuse in its place, each by its configuration and its name.
    pub down_with_it: Vec<(ObjectRef, String)>,
}

impl DownWebhook {
    /// A strategic merge finds the webhook by its name, and leaves the configuration's others alone.
    pub(crate) fn commands_to_fail_open(&self) -> Vec<String> {
        let own = self.configurations.iter().map(|it| (it, &self.name));
        let mut changes = BTreeMap::<_, (_, Vec<_>)>::new();
        for (object, name) in own.chain(self.down_with_it.iter().map(|it| (&it.0, &it.1))) {
            let (_, webhooks) = changes
                .entry(object.to_string())
                .or_insert((object, Vec::new()));
            webhooks.push(json!({"name": name, "failurePolicy": "Ignore"}));
        }
        let patch =
            |(object, webhooks)| kubectl::strategic_patch(object, &json!({"webhooks": webhooks}));
        changes.into_values().map(patch).collect()
    }
}
