//! Kubernetes Events. They are sent in the background, so a failed one never holds a step.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::core::ObjectMeta;
use kube::{Api, Client};
use offramp::text;
use offramp_kinds::capi;

const MAX_NOTE_BYTES: usize = 1000;
const MAX_INSTANCE_BYTES: usize = 128;

#[derive(Clone)]
pub(crate) struct Events {
    client: Client,
    instance: String,
}

/// For one of Cluster API's objects, which may be gone.
pub(crate) fn capi_reference(
    kind: &str,
    namespace: &str,
    name: &str,
    uid: &str,
) -> ObjectReference {
    ObjectReference {
        api_version: Some(capi::API_VERSION.to_owned()),
        kind: Some(kind.to_owned()),
        namespace: Some(namespace.to_owned()),
        name: Some(name.to_owned()),
        uid: Some(uid.to_owned()),
        ..ObjectReference::default()
    }
}

impl Events {
    pub(crate) fn new(client: Client) -> Self {
        let instance = text::clip(&offramp_runtime::pod_name(), MAX_INSTANCE_BYTES);
        Self { client, instance }
    }

    pub(crate) fn normal(&self, about: ObjectReference, reason: &str, note: &str) {
        self.send(about, "Normal", reason, note);
    }

    pub(crate) fn warning(&self, about: ObjectReference, reason: &str, note: &str) {
        self.send(about, "Warning", reason, note);
    }

    fn send(&self, about: ObjectReference, type_: &str, reason: &str, note: &str) {
        let note = text::clip(&text::printable(note), MAX_NOTE_BYTES);
        tracing::info!(
            kind = about.kind,
            namespace = about.namespace,
            name = about.name,
            reason,
            "{note}"
        );
        let events = Api::<Event>::namespaced(
            self.client.clone(),
            about.namespace.as_deref().unwrap_or_default(),
        );
        let action = if about.kind.as_deref() == Some("NodeMaintenance") {
            "Maintain"
        } else {
            "Remove"
        };
        let event = Event {
            // kube's recorder adds a suffix to the object's own name, which may already be as long as a name can be.
            metadata: ObjectMeta {
                generate_name: Some("offramp-".to_owned()),
                ..ObjectMeta::default()
            },
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(type_.to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(note),
            action: Some(action.to_owned()),
            regarding: Some(about),
            reporting_controller: Some("offramp.dev/orchestrator".to_owned()),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        };
        tokio::spawn(async move {
            if let Err(error) = events.create(&PostParams::default(), &event).await {
                tracing::warn!(%error, reason = event.reason, "an Event was not written");
            }
        });
    }
}
