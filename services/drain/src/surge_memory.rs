//! What one call knows about surges that the pods do not show: its patches under way, and how each surge ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::{SurgeState, SurgedPod};
use offramp_disruption::pod;
use offramp_kinds::{is_deleting, marks::surge, reference, time};

use crate::decide::{PodChange, PodPatch, Remark};

/// How long the watch gets to show a patch before it is sent again.
const REPEAT_AFTER: Duration = Duration::from_secs(2);
/// A pod is isolated a second time if its quota had no room at first. Beyond that, something is fighting the patch.
const MAX_ISOLATIONS: u32 = 3;

/// Both maps are by pod UID.
#[derive(Clone, Debug, Default)]
pub(crate) struct SurgeMemory {
    patches: BTreeMap<String, Patching>,
    seen: BTreeMap<String, Seen>,
}

/// The last patch of a pod.
#[derive(Clone, Debug, Default)]
struct Patching {
    isolates: bool,
    /// None while it is under way.
    outcome: Option<PatchOutcome>,
    /// When it was sent, or answered.
    time: Timestamp,
    /// Why the last patch that came back failed. It stands while that patch is repeated.
    failure: Option<String>,
    /// The version of the pod that it applies to.
    version: Option<String>,
    undo_why: String,
    isolations: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PatchOutcome {
    Applied,
    /// The pod had changed. Its watch brings a new decision.
    Stale,
    /// It may or may not have been applied.
    Failed(String),
    Refused(String),
}

#[derive(Clone, Debug)]
struct Seen {
    surge: SurgedPod,
    is_replaced: bool,
}

impl SurgeMemory {
    pub(crate) fn has_patched(&self, pod: &Pod) -> bool {
        self.patch_of(pod).is_some()
    }

    fn patch_of(&self, pod: &Pod) -> Option<&Patching> {
        self.patches.get(pod::uid(pod))
    }

    /// This version of the pod may be isolated by now, although it does not show that.
    pub(crate) fn is_isolating(&self, pod: &Pod) -> bool {
        self.patch_of(pod).is_some_and(|patch| {
            let is_refused = matches!(patch.outcome, Some(PatchOutcome::Refused(_)));
            patch.isolates && !is_refused && patch.version == pod.metadata.resource_version
        })
    }

    pub(crate) fn failure_to_patch(&self, pod: &Pod) -> Option<&str> {
        self.patch_of(pod)?.failure.as_deref()
    }

    pub(crate) fn refusal_to_isolate(&self, pod: &Pod) -> Option<&str> {
        let patch = self.patch_of(pod)?;
        match &patch.outcome {
            Some(PatchOutcome::Refused(words)) if patch.isolates => Some(words),
            _ if patch.isolations >= MAX_ISOLATIONS && !self.is_isolating(pod) => {
                Some("something keeps putting it back into its ReplicaSet")
            }
            _ => None,
        }
    }

    pub(crate) fn refusal_to_undo(&self, pod: &Pod) -> Option<&str> {
        match self
            .patch_of(pod)
            .filter(|patch| !patch.isolates)?
            .outcome
            .as_ref()?
        {
            PatchOutcome::Refused(words) => Some(words),
            _ => None,
        }
    }

    /// A pod has one patch at a time, and the same version is patched again only after a pause.
    pub(crate) fn may_patch(&self, pod: &Pod, now: Timestamp) -> bool {
        self.patch_of(pod).is_none_or(|last| {
            let is_new_version = last.version != pod.metadata.resource_version;
            last.outcome.is_some()
                && (is_new_version || time::elapsed(last.time, now) >= REPEAT_AFTER)
        })
    }

    pub(crate) fn sent(&mut self, patch: &PodPatch, now: Timestamp) {
        let last = self
            .patches
            .entry(pod::uid(&patch.pod).to_owned())
            .or_default();
        *last = Patching {
            isolates: patch.isolates(),
            outcome: None,
            time: now,
            failure: last.failure.take(),
            version: patch.pod.metadata.resource_version.clone(),
            undo_why: match &patch.change {
                PodChange::Isolate(_) => String::new(),
                PodChange::Undo { why, .. } => why.clone(),
            },
            isolations: last.isolations,
        };
    }

    pub(crate) fn answered(&mut self, pod: &Pod, outcome: PatchOutcome, now: Timestamp) {
        if let Some(patch) = self.patches.get_mut(pod::uid(pod)) {
            patch.isolations += u32::from(patch.isolates && outcome == PatchOutcome::Applied);
            patch.failure = match &outcome {
                PatchOutcome::Failed(error) => Some(error.clone()),
                _ => None,
            };
            patch.outcome = Some(outcome);
            patch.time = now;
        }
    }

    /// Follows each surge by the watch, whoever made the change.
    pub(crate) fn saw(&mut self, pods: &[Arc<Pod>], remarks: &BTreeMap<String, Remark>) {
        for pod in pods
            .iter()
            .filter(|pod| surge::is_isolated(pod) && !is_deleting(&***pod))
        {
            let uid = pod::uid(pod);
            let was_replaced = self.seen.get(uid).is_some_and(|seen| seen.is_replaced);
            let seen = Seen {
                surge: surged(pod, SurgeState::Isolated, ""),
                is_replaced: was_replaced || remarks.get(uid) == Some(&Remark::Replaced),
            };
            self.seen.insert(uid.to_owned(), seen);
        }
        let open = self
            .seen
            .iter_mut()
            .filter(|(_, seen)| seen.surge.state() == SurgeState::Isolated);
        for (uid, seen) in open {
            let undo = self.patches.get(uid).filter(|patch| !patch.isolates);
            let is_undone = match pods.iter().find(|pod| pod::uid(pod) == uid) {
                Some(pod) if !surge::is_isolated(pod) => true,
                Some(pod) if !is_deleting(&**pod) => continue,
                Some(_) => false,
                None => undo.is_some_and(|undo| undo.outcome == Some(PatchOutcome::Applied)),
            };
            seen.surge.set_state(match (is_undone, seen.is_replaced) {
                (true, _) => SurgeState::Undone,
                (false, true) => SurgeState::Replaced,
                (false, false) => SurgeState::CutShort,
            });
            seen.is_replaced = false;
            if let Some(undo) = undo.filter(|_| is_undone) {
                seen.surge.why.clone_from(&undo.undo_why);
            }
        }
    }

    /// A pod that was asked to surge has been evicted as usual. One whose surge was undone says so already.
    pub(crate) fn skipped(&mut self, pod: &Pod, why: &str) {
        self.seen
            .entry(pod::uid(pod).to_owned())
            .or_insert_with(|| Seen {
                surge: surged(pod, SurgeState::Skipped, why),
                is_replaced: false,
            });
    }

    pub(crate) fn report(&self) -> Vec<SurgedPod> {
        let mut surges: Vec<_> = self.seen.values().map(|seen| seen.surge.clone()).collect();
        surges.sort_by_cached_key(|surge| surge.pod.as_ref().map(ToString::to_string));
        surges
    }
}

fn surged(pod: &Pod, state: SurgeState, why: &str) -> SurgedPod {
    SurgedPod {
        pod: Some(reference(pod)),
        owner: pod::workload(pod),
        state: state.into(),
        why: why.to_owned(),
    }
}
