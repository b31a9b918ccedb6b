//! Kubernetes Events. They are sent in the background, so a failed one never holds a step.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder};
use offramp::text;

const MAX_NOTE_BYTES: usize = 1000;

pub(crate) struct Events(Client);

impl Events {
    pub(crate) fn new(client: Client) -> Self {
        Self(client)
    }

    pub(crate) fn normal(&self, about: ObjectReference, reason: &str, note: &str) {
        self.send(about, EventType::Normal, reason, note);
    }

    pub(crate) fn warning(&self, about: ObjectReference, reason: &str, note: &str) {
        self.send(about, EventType::Warning, reason, note);
    }

    fn send(&self, about: ObjectReference, type_: EventType, reason: &str, note: &str) {
        let note = text::clip(&text::printable(note), MAX_NOTE_BYTES);
        tracing::info!(
            kind = about.kind,
            namespace = about.namespace,
            name = about.name,
            reason,
            "{note}"
        );
        let event = Event {
            type_,
            reason: reason.to_owned(),
            note: Some(note),
            action: "Remove".to_owned(),
            secondary: None,
        };
        // A shared recorder would fold Events of one reason into a series, and lose their different notes.
        let recorder = Recorder::new(self.0.clone(), "offramp.dev/orchestrator".into());
        tokio::spawn(async move {
            if let Err(error) = crate::bounded(recorder.publish(&event, &about)).await {
                tracing::warn!(%error, reason = event.reason, "an Event was not written");
            }
        });
    }
}
