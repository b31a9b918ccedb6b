//! An admission webhook that fails closed and cannot be reached, and what gets a request past it.

use std::collections::BTreeMap;

use offramp::ObjectRef;
use offramp_kinds::kubectl;
use serde_json::json;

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
        let patch = |(object, webhooks)| {
            let change = json!({"webhooks": webhooks}).to_string();
            kubectl::on_object("patch", object, &["--type", "strategic", "-p", &change])
        };
        changes.into_values().map(patch).collect()
    }
}
