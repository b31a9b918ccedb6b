//! Naming whatever holds a removal.
//!
//! Blockers are for people. They are worked out afresh at each step, and no decision reads them back.

use std::time::Duration;

use offramp::{Blocker, BlockerReason};
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::records::{State, Step, store_blockers};
use offramp_kinds::{kubectl, marks};

use super::Removal;

/// A removal that has waited for 15 s must have a blocker. So after this long with nothing else to name, the wait
/// itself becomes one. The next step comes within 5 s, which is in time.
const NAME_WAIT_AFTER: Duration = Duration::from_secs(9);

/// The blockers of a service's last answer.
#[derive(Default)]
pub(super) struct ServiceBlockers {
    listed: Vec<Blocker>,
    /// How many more the service counted than it listed.
    unlisted: usize,
    /// The uptime since which the removal has had no blocker of any kind.
    unnamed_since: Option<Duration>,
}

impl ServiceBlockers {
    pub(super) fn set(&mut self, blockers: Vec<Blocker>, count: u32) {
        self.unlisted = (count as usize).saturating_sub(blockers.len());
        self.listed = blockers;
    }

    /// Restores the blockers from a record, except those that the orchestrator works out by itself at each step.
    pub(super) fn restore(&mut self, stored: Vec<Blocker>, count: u32) {
        self.set(stored, count);
        self.listed.retain(|blocker| {
            !matches!(
                blocker.reason(),
                BlockerReason::Paused
                    | BlockerReason::Hook
                    | BlockerReason::WaitingForClusterApi
                    | BlockerReason::InvalidConfiguration
                    | BlockerReason::PatchRefused
                    | BlockerReason::Queued
                    | BlockerReason::WindowClosed
                    | BlockerReason::Held
            )
        });
    }

    pub(super) fn clear(&mut self) {
        self.set(Vec::new(), 0);
    }
}

impl Removal {
    pub(super) fn name_blockers(&mut self) {
        let mut blockers = self.current_blockers();
        if !blockers.is_empty() || self.state() == State::Finished {
            self.service_blockers.unnamed_since = None;
        } else {
            let since = *self
                .service_blockers
                .unnamed_since
                .get_or_insert(self.clock.uptime);
            if self.clock.uptime >= since + NAME_WAIT_AFTER {
                blockers.push(self.unexplained_wait());
            }
        }
        let unlisted = if self.waits_on_service() {
            self.service_blockers.unlisted
        } else {
            0
        };
        self.status.blocker_count = (blockers.len() + unlisted).try_into().unwrap_or(u32::MAX);
        self.status.blockers = store_blockers(&blockers, &self.status.blockers, self.clock.now);
        self.status.follow_waits(&blockers, self.clock.now);
    }

    /// What holds the removal now, with offramp's own troubles first.
    pub(super) fn current_blockers(&self) -> Vec<Blocker> {
        let mut blockers = Vec::new();
        if self.record.is_failing() && self.state() != State::Finished {
            let message = format!(
                "the removal's record cannot be written: {}",
                self.record.error()
            );
            let blocker =
                Blocker::passing(BlockerReason::ServiceFailing, self.machine_ref(), message);
            blockers.push(
                blocker.with_remedy("Check offramp's CRDs, and the orchestrator's rights to them."),
            );
        }
        if self.waits_on_service() {
            // A hard deadline or a surge mode that cannot be understood might have ended this wait.
            if !self.service_blockers.listed.is_empty() && self.state() == State::Draining {
                blockers.extend(self.invalid_setting(marks::OVERRIDE_PDBS_AFTER));
                blockers.extend(self.invalid_surge_setting());
            }
            blockers.extend(self.service_blockers.listed.iter().cloned());
        } else {
            blockers.extend(self.blockers_of_state());
        }
        blockers
    }

    /// Whether the removal waits on a service, rather than on something that the view shows.
    fn waits_on_service(&self) -> bool {
        match self.state() {
            State::Checking | State::Draining | State::VolumeWait | State::LoadBalancerWait => true,
            State::NodeDeletion => self.status.outcome(Step::NodeDeletion).is_none(),
            State::Observing => self.is_cluster_api_draining(),
            State::CleanUp if self.waits_only_for_surges() => true,
            State::Pending
            | State::OtherHooks
            | State::CleanUp
            | State::InstanceDeletion
            | State::Queued
            | State::Held
            | State::Settling
            | State::Paused
            | State::Finished => false,
        }
    }

    /// The surges are named as the blocker only once the hook is off. Until then the hook is what holds the Machine.
    fn waits_only_for_surges(&self) -> bool {
        self.status.surging && !self.view.has_hook()
    }

    fn blockers_of_state(&self) -> Vec<Blocker> {
        let cluster = self.view.cluster();
        match (self.state(), self.view.machine()) {
            (State::Finished, _) => Vec::new(),
            (State::Paused, _) => Vec::from_iter(self.pause_blocker()),
            (State::Queued | State::Held, _) => self.pace_blockers(),
            (State::Settling, _) => self.settling_blockers(),
            (State::CleanUp, _) => {
                let held = self.is_handover_held().then(|| self.pace_blockers());
                held.into_iter().flatten().chain(self.patch_blocker()).collect()
            }
            (State::Pending, _) if cluster.is_some() => vec![self.waiting_for_cluster_api(
                "the control plane's object cannot be read, so Cluster API has to say whether a drain is due",
                "Let the orchestrator get the object in the Cluster's spec.controlPlaneRef.",
            )],
            (State::OtherHooks, Some(_)) => self.other_hook_blockers(),
            (_, Some(machine)) => capi::machine_blockers(machine, cluster),
            (_, None) => vec![self.waiting_for_cluster_api(
                &self.infrastructure_may_remain(),
                "Make sure that the instance is gone, then run kubectl offramp delete-node.",
            )],
        }
    }

    pub(super) fn other_hook_blockers(&self) -> Vec<Blocker> {
        let machine = self.view.machine();
        let hooks = machine.map(|machine| capi::hook_blockers(machine, capi::PRE_DRAIN_HOOKS));
        let mut hooks = hooks.unwrap_or_default();
        for hook in &mut hooks {
            // They are dated from when offramp first waited for them: a hook may appear in mid-drain.
            hook.since = None;
            if self.must_outwait_other_hooks() {
                hook.message += ", and offramp's stays too, because the Cluster paces its drains";
            }
        }
        hooks
    }

    fn pause_blocker(&self) -> Option<Blocker> {
        // A paused Cluster also holds a removal whose Machine has gone.
        let mut stand_in = Machine::default();
        stand_in.metadata.namespace = Some(self.spec.namespace.clone());
        stand_in.metadata.name = Some(self.spec.machine.clone());
        capi::paused_blocker(
            self.view.machine().unwrap_or(&stand_in),
            self.view.cluster()?,
        )
    }

    fn patch_blocker(&self) -> Option<Blocker> {
        let error = self.machine_writes.patch_error.as_ref()?;
        if !self.view.has_hook() {
            return None;
        }
        let message = format!("offramp cannot take its hook off: {}", error.message);
        let blocker = if error.is_refusal {
            Blocker::lasting(BlockerReason::PatchRefused, self.machine_ref(), message)
        } else {
            Blocker::passing(BlockerReason::PatchRefused, self.machine_ref(), message)
        };
        Some(blocker.with_remedy(format!(
            "Let the orchestrator patch the Machine, or take the hook off yourself: {}",
            kubectl::remove_annotation(&self.machine_ref(), marks::HOOK)
        )))
    }

    fn waiting_for_cluster_api(&self, message: &str, remedy: &str) -> Blocker {
        Blocker::passing(
            BlockerReason::WaitingForClusterApi,
            self.machine_ref(),
            message,
        )
        .with_remedy(remedy)
    }

    fn unexplained_wait(&self) -> Blocker {
        let (message, remedy) = match self.state() {
            State::CleanUp if self.waits_only_for_surges() => (
                "drain has not yet said that no pod is left isolated",
                "If this lasts, read the log of offramp-drain.",
            ),
            State::CleanUp => (
                "offramp's patch of the Machine has not taken effect yet",
                "If this lasts, check the management API, and look for a webhook that puts the hook back.",
            ),
            State::NodeDeletion => (
                "node-deletion has not answered yet",
                "If this lasts, read the log of offramp-node-deletion.",
            ),
            _ => (
                "drain has not said what holds the Node",
                "If this lasts, read the log of offramp-drain.",
            ),
        };
        Blocker::passing(BlockerReason::ServiceFailing, self.machine_ref(), message)
            .with_remedy(remedy)
    }
}
