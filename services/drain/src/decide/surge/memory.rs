//! What one call knows about surges that the pods do not show: its patches under way, and how each surge ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::{self, SurgeState, SurgedPod};
use offramp_disruption::pod;
use offramp_kinds::marks::withdrawal::is_withdrawn;
use offramp_kinds::{is_deleting, marks::surge, reference, time};

use crate::decide::{PodChange, PodPatch, Remark};

/// How long the watch gets to show a patch before it is sent again.
pub(super) const REPEAT_AFTER: Duration = Duration::from_secs(2);
/// How long a budget's controller gets to count a pod that has been given a controller. Its status does not show that.
const RECOUNT_TIME: Duration = Duration::from_secs(1);
/// A pod is isolated a second time if its quota had no room at first. Beyond that, something is fighting the patch.
const MAX_ISOLATIONS: u32 = 3;

/// Both maps are by pod UID.
#[derive(Clone, Debug, Default)]
pub(crate) struct SurgeMemory {
    patches: BTreeMap<String, LastPatch>,
    tracked: BTreeMap<String, TrackedSurge>,
}

#[derive(Clone, Debug)]
struct LastPatch {
    patch: PodPatch,
    /// None while it is under way.
    outcome: Option<PatchOutcome>,
    /// When it was sent, or answered.
    time: Timestamp,
    /// Why the last patch that came back failed. It stands while that patch is repeated.
    failure: Option<String>,
    /// How many patches that isolate this pod have been applied.
    isolations: u32,
}

impl LastPatch {
    fn is_for_version_of(&self, pod: &Pod) -> bool {
        self.patch.pod.metadata.resource_version == pod.metadata.resource_version
    }

    fn refusal(&self) -> Option<&str> {
        match &self.outcome {
            Some(PatchOutcome::Refused(words)) => Some(words),
            _ => None,
        }
    }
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

#[derive(Clone, Debug, Default)]
struct TrackedSurge {
    surge: SurgedPod,
    is_replaced: bool,
}

impl SurgeMemory {
    pub(crate) fn has_patched(&self, pod: &Pod) -> bool {
        self.patch_of(pod).is_some()
    }

    fn patch_of(&self, pod: &Pod) -> Option<&LastPatch> {
        self.patches.get(pod::uid(pod))
    }

    /// Whether a patch to isolate this version of the pod was sent and not refused. The pod may then be isolated
    /// already, although the watch does not show it yet.
    pub(crate) fn is_isolating(&self, pod: &Pod) -> bool {
        let last = self.patch_of(pod).filter(|it| it.is_for_version_of(pod));
        last.is_some_and(|last| last.patch.isolates() && last.refusal().is_none())
    }

    pub(crate) fn awaits_recount(&self, pod: &Pod, now: Timestamp) -> bool {
        self.patch_of(pod).is_some_and(|last| {
            pod::controller(&last.patch.pod).is_none()
                && (last.outcome.is_none() || time::elapsed(last.time, now) < RECOUNT_TIME)
        })
    }

    pub(crate) fn failure_to_patch(&self, pod: &Pod) -> Option<&str> {
        self.patch_of(pod)?.failure.as_deref()
    }

    pub(crate) fn refusal_to_isolate(&self, pod: &Pod) -> Option<&str> {
        let last = self.patch_of(pod)?;
        let is_fought = last.isolations >= MAX_ISOLATIONS && !self.is_isolating(pod);
        let refusal = last.refusal().filter(|_| last.patch.isolates());
        refusal.or(is_fought.then_some("something keeps putting it back into its ReplicaSet"))
    }

    pub(crate) fn refusal_to_undo(&self, pod: &Pod) -> Option<&str> {
        let last = self.patch_of(pod)?;
        last.refusal().filter(|_| !last.patch.isolates())
    }

    pub(crate) fn may_patch(&self, pod: &Pod, now: Timestamp) -> bool {
        self.patch_of(pod).is_none_or(|last| {
            last.outcome.is_some()
                && (!last.is_for_version_of(pod) || time::elapsed(last.time, now) >= REPEAT_AFTER)
        })
    }

    pub(crate) fn sent(&mut self, patch: &PodPatch, now: Timestamp) {
        let before = self.patch_of(&patch.pod);
        let last = LastPatch {
            patch: patch.clone(),
            outcome: None,
            time: now,
            failure: before.and_then(|it| it.failure.clone()),
            isolations: before.map_or(0, |it| it.isolations),
        };
        self.patches.insert(pod::uid(&patch.pod).to_owned(), last);
    }

    pub(crate) fn answered(&mut self, pod: &Pod, outcome: PatchOutcome, now: Timestamp) {
        if let Some(last) = self.patches.get_mut(pod::uid(pod)) {
            last.isolations += u32::from(last.patch.isolates() && outcome == PatchOutcome::Applied);
            last.failure = match &outcome {
                PatchOutcome::Failed(error) => Some(error.clone()),
                _ => None,
            };
            last.outcome = Some(outcome);
            last.time = now;
        }
    }

    /// Updates each surge's state from what the watch shows, so that changes made by others are reported too.
    pub(crate) fn saw_pods(&mut self, pods: &[Arc<Pod>], remarks: &BTreeMap<String, Remark>) {
        let is_surging = |pod: &&Arc<Pod>| surge::is_isolated(pod) && !is_deleting(&***pod);
        for pod in pods.iter().filter(is_surging) {
            let uid = pod::uid(pod);
            let tracked = self.tracked.entry(uid.to_owned()).or_default();
            let mut withdrawal = tracked.surge.withdrawal.take();
            let withdrawn = is_withdrawn(pod);
            withdrawal.take_if(|it| it.withdrawn && !withdrawn);
            if withdrawn {
                withdrawal.get_or_insert_default().withdrawn = true;
            }
            tracked.surge = SurgedPod {
                withdrawal,
                ..surged(pod, SurgeState::Isolated, "")
            };
            tracked.is_replaced |= withdrawn || remarks.get(uid) == Some(&Remark::Replaced);
        }
        let is_open = |tracked: &TrackedSurge| tracked.surge.state() == SurgeState::Isolated;
        let open = self.tracked.iter_mut().filter(|(_, it)| is_open(it));
        for (uid, tracked) in open {
            let undo = self
                .patches
                .get(uid)
                .filter(|it| matches!(it.patch.change, PodChange::Undo { .. }));
            let is_undone = match pods.iter().find(|pod| pod::uid(pod) == uid) {
                Some(pod) if !surge::is_isolated(pod) => {
                    let workload = pod::workload(pod);
                    let is_back = workload.is_some() && workload == tracked.surge.owner;
                    if !is_back {
                        tracked.is_replaced = false;
                        tracked.surge.why = match workload {
                            Some(adopter) => format!("{adopter} has adopted it"),
                            None => "somebody has taken it from its Deployment".to_owned(),
                        };
                    }
                    is_back
                }
                Some(pod) if !is_deleting(&**pod) => continue,
                Some(_) => false,
                None => undo.is_some_and(|undo| undo.outcome == Some(PatchOutcome::Applied)),
            };
            let state = match (is_undone, std::mem::take(&mut tracked.is_replaced)) {
                (true, _) => SurgeState::Undone,
                (false, true) => SurgeState::Replaced,
                (false, false) => SurgeState::CutShort,
            };
            tracked.surge.set_state(state);
            if is_undone && let Some(PodChange::Undo { why, .. }) = undo.map(|it| &it.patch.change)
            {
                tracked.surge.why.clone_from(why);
            }
        }
    }

    /// Records whether an isolated pod is to be withdrawn. Only the watch shows that it has been.
    pub(crate) fn planned_traffic(&mut self, pod: &Pod, report: &v1::Withdrawal) {
        if let Some(tracked) = self.tracked.get_mut(pod::uid(pod)) {
            tracked.surge.withdrawal = Some(report.clone());
        }
    }

    /// Records that a pod was evicted as usual although surge was asked for. A pod whose surge was undone keeps that
    /// state.
    pub(crate) fn skipped(&mut self, pod: &Pod, why: &str) {
        self.tracked
            .entry(pod::uid(pod).to_owned())
            .or_insert_with(|| TrackedSurge {
                surge: surged(pod, SurgeState::Skipped, why),
                is_replaced: false,
            });
    }

    pub(crate) fn report(&self) -> Vec<SurgedPod> {
        let mut surges: Vec<_> = self.tracked.values().map(|it| it.surge.clone()).collect();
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
        withdrawal: None,
    }
}
