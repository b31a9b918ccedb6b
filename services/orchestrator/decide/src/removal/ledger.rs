//! The record's lists of pods and volumes: the plan, the losses, and what was forced, surged, left or freed.
//!
//! A pod is a *loss* if nothing recreates it, if its emptyDir goes with it, or if it is still on the Node when the
//! instance goes. The first preview foresees some losses, and drain reports those of pods that come later.

use std::collections::HashSet;

use offramp::drain::v1::{self, DrainResponse, PodAction, RemovalMethod, RemovedPod, SurgeState};
use offramp::node_deletion::v1::DeleteNodeResponse;
use offramp::{ObjectRef, text};
use offramp_kinds::records::{
    ForceMethod, ForcedPod, Loss, PlannedPod, RemovalStatus, StoredRef, SurgeOutcome, SurgedPod,
};

use crate::status_fields::MAX_LISTED;

#[derive(Default)]
pub(super) struct Ledger {
    plan: Overflow,
    losses: Overflow,
    announced: Overflow,
    forced: Overflow,
    surged: Overflow,
    left: Overflow,
    freed: Overflow,
}

/// What did not fit on a list, and was only counted. Drain repeats itself in every message, and this keeps an entry
/// from being counted again. It is not stored, so after a restart a count can be too high, but never too low.
#[derive(Default)]
struct Overflow(HashSet<StoredRef>);

impl Overflow {
    /// Lists an entry about `object`, or counts it in `unlisted`.
    fn add<T>(&mut self, object: StoredRef, entry: T, list: &mut Vec<T>, unlisted: &mut u32) {
        if list.len() < MAX_LISTED && !self.0.contains(&object) {
            list.push(entry);
        } else {
            *unlisted = unlisted.saturating_add(self.0.insert(object).into());
        }
    }

    fn add_once(&mut self, object: &ObjectRef, list: &mut Vec<StoredRef>, unlisted: &mut u32) {
        let object = StoredRef::from(object);
        if !list.contains(&object) {
            self.add(object.clone(), object, list, unlisted);
        }
    }
}

impl Ledger {
    /// A pod stays on the plan, as it was first seen, after it has left.
    pub(super) fn planned(&mut self, status: &mut RemovalStatus, pods: &[v1::PlannedPod]) {
        for planned in pods.iter().map(planned_pod) {
            self.lose(status, planned.loss());
            if status.plan.iter().all(|known| known.pod != planned.pod) {
                let (list, unlisted) = (&mut status.plan, &mut status.unlisted.plan);
                self.plan.add(planned.pod.clone(), planned, list, unlisted);
            }
        }
    }

    pub(super) fn progressed(&mut self, status: &mut RemovalStatus, progress: &DrainResponse) {
        for removed in &progress.removed {
            // A pod that has gone loses its unconfirmed entry. It is listed again, as confirmed, only if it really was
            // forced: its budget may have allowed an eviction in the meantime.
            let pod = stored(&removed.pod);
            status.forced.retain(|it| !it.unconfirmed || it.pod != pod);
            if self.announced.0.remove(&pod) {
                status.unlisted.forced = status.unlisted.forced.saturating_sub(1);
            }
            self.force(status, removed, false);
        }
        for due in &progress.to_force {
            self.force(status, due, true);
        }
        for pod in &progress.losses {
            self.lose(status, planned_pod(pod).loss());
        }
        self.surged(status, &progress.surges);
    }

    pub(super) fn surged(&mut self, status: &mut RemovalStatus, surges: &[v1::SurgedPod]) {
        for surge in surges {
            let outcome = match surge.state() {
                SurgeState::Isolated => SurgeOutcome::Isolated,
                SurgeState::Replaced => SurgeOutcome::Replaced,
                SurgeState::CutShort => SurgeOutcome::CutShort,
                SurgeState::Undone => SurgeOutcome::Undone,
                SurgeState::Skipped => SurgeOutcome::Skipped,
                SurgeState::Unspecified => continue,
            };
            let entry = SurgedPod {
                pod: stored(&surge.pod),
                outcome: outcome.name().to_owned(),
                why: text::printable(&surge.why),
                withdrawal: surge.withdrawal.as_ref().map(Into::into),
            };
            let (list, unlisted) = (&mut status.surged, &mut status.unlisted.surged);
            let was_undone = |it: &SurgedPod| it.outcome == SurgeOutcome::Undone.name();
            match list.iter_mut().find(|listed| listed.pod == entry.pod) {
                // A later call evicts the pod as usual, and does not know that its surge was undone.
                Some(listed) if outcome == SurgeOutcome::Skipped && was_undone(listed) => {}
                Some(listed) => *listed = entry,
                None => self.surged.add(entry.pod.clone(), entry, list, unlisted),
            }
        }
    }

    pub(super) fn left(&mut self, status: &mut RemovalStatus, objects: &[ObjectRef]) {
        for object in objects {
            let (list, unlisted) = (&mut status.left, &mut status.unlisted.left);
            self.left.add_once(object, list, unlisted);
        }
    }

    /// The pods that a preview finds on a Node whose instance is being deleted.
    pub(super) fn doomed(&mut self, status: &mut RemovalStatus, pods: &[v1::PlannedPod]) {
        for pod in pods
            .iter()
            .filter(|pod| !matches!(pod.action(), PodAction::Skip | PodAction::StopLast))
        {
            let loss = with_instance(&pod.pod, &pod.lost_volumes, pod.lost_for_good);
            self.lose(status, Some(loss));
        }
    }

    pub(super) fn node_deleted(&mut self, status: &mut RemovalStatus, answer: &DeleteNodeResponse) {
        // After a mismatch, the pods of that Node's name are another instance's.
        if !status.node_mismatch {
            for pod in &answer.stranded {
                let loss = with_instance(&pod.pod, &pod.lost_volumes, pod.lost_for_good);
                self.lose(status, Some(loss));
            }
        }
        let stranded: Vec<_> = answer.stranded.iter().flat_map(|it| &it.pod).collect();
        for freed in answer.freed.iter().filter(|it| !stranded.contains(it)) {
            let (list, unlisted) = (&mut status.freed, &mut status.unlisted.freed);
            self.freed.add_once(freed, list, unlisted);
        }
    }

    fn lose(&mut self, status: &mut RemovalStatus, loss: Option<Loss>) {
        let Some(loss) = loss else { return };
        let (list, unlisted) = (&mut status.losses, &mut status.unlisted.losses);
        match list.iter_mut().find(|known| known.pod == loss.pod) {
            Some(known) => known.with_instance |= loss.with_instance,
            None => self.losses.add(loss.pod.clone(), loss, list, unlisted),
        }
    }

    fn force(&mut self, status: &mut RemovalStatus, removed: &RemovedPod, unconfirmed: bool) {
        let is_cut = removed.grace_period_seconds.is_some();
        let method = match removed.method() {
            RemovalMethod::BudgetOverridden => ForceMethod::BudgetOverridden,
            RemovalMethod::Fenced => ForceMethod::Fenced,
            RemovalMethod::GraceCut => ForceMethod::GraceCut,
            RemovalMethod::Evicted if is_cut => ForceMethod::GraceCut,
            RemovalMethod::Evicted | RemovalMethod::Unspecified => return,
        };
        let entry = ForcedPod {
            pod: stored(&removed.pod),
            method: method.name().to_owned(),
            grace_period_seconds: removed.grace_period_seconds,
            budgets: removed.budgets.iter().map(StoredRef::from).collect(),
            unconfirmed,
        };
        let overflow = if unconfirmed {
            &mut self.announced
        } else {
            &mut self.forced
        };
        let (list, unlisted) = (&mut status.forced, &mut status.unlisted.forced);
        let is_same = |it: &ForcedPod| it.pod == entry.pod && it.method == entry.method;
        if !list.iter().any(is_same) {
            overflow.add(entry.pod.clone(), entry, list, unlisted);
        }
    }
}

/// Once no pod is isolated, ends the surges that are still listed as open. A call that was cancelled may have undone
/// one, and its pod is then among `pods_left`.
pub(super) fn close_surges(status: &mut RemovalStatus, pods_left: &[ObjectRef]) {
    let is_open = |it: &&mut SurgedPod| it.outcome == SurgeOutcome::Isolated.name();
    for surged in status.surged.iter_mut().filter(is_open) {
        let (outcome, why) = if pods_left.contains(&ObjectRef::from(&surged.pod)) {
            (SurgeOutcome::Undone, "the drain did not go on with it")
        } else {
            (SurgeOutcome::CutShort, "offramp did not see how it ended")
        };
        (surged.outcome, surged.why) = (outcome.name().to_owned(), why.to_owned());
    }
}

fn stored(object: &Option<ObjectRef>) -> StoredRef {
    object.as_ref().map(StoredRef::from).unwrap_or_default()
}

fn with_instance(pod: &Option<ObjectRef>, lost_volumes: &[String], lost_for_good: bool) -> Loss {
    Loss {
        pod: stored(pod),
        lost_volumes: lost_volumes.to_vec(),
        lost_for_good,
        with_instance: true,
    }
}

fn planned_pod(pod: &v1::PlannedPod) -> PlannedPod {
    let action = match pod.action() {
        PodAction::Evict => PlannedPod::EVICT,
        PodAction::WaitForCompletion => "WaitForCompletion",
        PodAction::StopLast => "StopLast",
        PodAction::Skip => "Skip",
        PodAction::Unspecified => "Unspecified",
    };
    PlannedPod {
        pod: stored(&pod.pod),
        owner: pod.owner.as_ref().map(StoredRef::from),
        action: action.to_owned(),
        order: pod.order,
        why: pod.why.clone(),
        lost_volumes: pod.lost_volumes.clone(),
        lost_for_good: pod.lost_for_good,
    }
}
