//! Lets some requests pass a webhook or a policy unasked.

use offramp::{ObjectRef, text};
use offramp_kinds::kubectl::on_object;
use serde_json::json;

#[derive(Clone, Debug)]
pub struct Exemption {
    pub exempt: Exempt,
    /// Each is a policy, or a configuration with the name of one of its webhooks.
    pub from: Vec<(ObjectRef, Option<String>)>,
}

#[derive(Clone, Debug)]
pub enum Exempt {
    Namespace(String),
    /// All objects of a resource that has no namespaces.
    Resource(&'static str),
}

impl Exemption {
    pub(super) fn advice(&self) -> String {
        let what = match &self.exempt {
            Exempt::Namespace(name) => format!("the namespace {name}"),
            Exempt::Resource(name) => format!("all {name}"),
        };
        let name = |(object, webhook): &(ObjectRef, Option<String>)| match webhook {
            Some(name) => format!("the webhook {name}"),
            None => object.to_string(),
        };
        let guards = text::capped_list(&Vec::from_iter(self.from.iter().map(name)), 3);
        text::escape_backticks(&format!("Exempt {what} from {guards}"))
    }

    /// A strategic merge finds webhooks and conditions by name, so one exemption does not undo another.
    pub(super) fn commands(&self) -> Vec<String> {
        let (name, expression) = match &self.exempt {
            Exempt::Namespace(name) => (
                format!("exempt-namespace/{name}"),
                format!("!has(request.namespace) || request.namespace != {name:?}"),
            ),
            Exempt::Resource(name) => (
                format!("exempt/{name}"),
                format!("request.resource.resource != {name:?}"),
            ),
        };
        let conditions = json!([{"name": name, "expression": expression}]);
        let command = |(object, webhook): &(ObjectRef, Option<String>)| {
            let change = match webhook {
                Some(name) => json!({"webhooks": [{"name": name, "matchConditions": conditions}]}),
                None => json!({"spec": {"matchConditions": conditions}}),
            };
            on_object(
                "patch",
                object,
                &["--type", "strategic", "-p", &change.to_string()],
            )
        };
        self.from.iter().map(command).collect()
    }
}
