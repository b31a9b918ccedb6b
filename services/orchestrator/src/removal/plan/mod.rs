//! A removal's next step: a pure function of its record, the world and the time.

mod drain;
mod gate;
mod instance;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::{Blocker, BlockerReason, ObjectRef};
use offramp_kinds::capi::{self, Cluster, Machine};
use offramp_kinds::marks::{self, Annotations, Mode};
use offramp_kinds::records::{MachineRemovalSpec, Outcome, RemovalStatus, Step, store_blockers};
use offramp_kinds::time;

use super::world::World;

const HOOK_OUTSTAYED: &str = "HookOutstayed";
const DRAIN_FAILING: &str = "DrainFailing";
/// Every reason for leaving a drain to Cluster API.
pub(crate) const FALL_BACKS: [&str; 2] = [HOOK_OUTSTAYED, DRAIN_FAILING];

/// None means never.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub unreachable: Option<Duration>,
    pub fallback: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Stop,
    Wait,
    Annotate(Annotations),
    Call(Call),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Preview,
    Drain(DrainTerms),
    DeleteNode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct DrainTerms {
    pub leave_remaining_pods: bool,
    pub skip_volume_wait: bool,
    pub override_pdbs_after: Option<Duration>,
    /// The Cluster has opted in to fencing.
    pub may_fence: bool,
    /// When one of the Machine's own timeouts could next expire.
    pub answer_within: Option<Duration>,
}

pub(super) struct Plan<'a> {
    pub spec: &'a MachineRemovalSpec,
    pub status: &'a mut RemovalStatus,
    pub world: &'a World,
    pub timeouts: Timeouts,
    /// When this process last saw a call end. A timer that ran while nobody was trying proves nothing.
    pub last_try: Option<Timestamp>,
    pub now: Timestamp,
}

impl<'a> Plan<'a> {
    /// Brings the record up to date, and says what to do once it is saved.
    pub(super) fn advance(mut self) -> Action {
        let world = self.world;
        let (cluster, machine) = (world.cluster.as_deref(), world.machine.as_deref());
        if world.sighting.moved || cluster.is_some_and(Cluster::is_moving) {
            return self.abandon(
                "Moved",
                "clusterctl is moving the Machine to another management cluster",
            );
        }
        if let Some(paused) = self.pause(cluster, machine) {
            (self.status.failing_since, self.status.unreachable_since) = (None, None);
            return if self.status.is_finished() {
                Action::Stop
            } else {
                self.hold(vec![paused])
            };
        }
        let mode = cluster.map(|cluster| {
            machine.map_or(marks::cluster_mode(cluster), |it| {
                marks::machine_mode(cluster, it)
            })
        });
        let released = mode.is_some_and(|mode| {
            mode.is_none() || (mode == Some(Mode::Observe) && self.spec.mode == Mode::Manage)
        });
        if released || self.status.is_finished() || self.spec.mode == Mode::Observe {
            if machine.is_some_and(marks::has_hook) {
                return Action::Annotate(vec![(marks::HOOK, None)]);
            }
            if released || self.status.is_finished() {
                return self.abandon("Released", "offramp no longer manages the Machine");
            }
        }

        self.identify(machine);
        match (self.spec.mode, cluster, machine) {
            (Mode::Observe, ..) => self.observe(cluster, machine),
            (_, None, Some(machine)) => self.hold(capi::machine_blockers(machine, None)),
            (_, Some(cluster), Some(machine)) if self.status.handover.is_none() => {
                self.before_handover(cluster, machine)
            }
            _ => self.after_handover(),
        }
    }

    fn pause(&self, cluster: Option<&Cluster>, machine: Option<&Machine>) -> Option<Blocker> {
        let mut stand_in = Machine::default();
        (stand_in.metadata.namespace, stand_in.metadata.name) = (
            Some(self.spec.namespace.clone()),
            Some(self.spec.machine.clone()),
        );
        capi::paused_blocker(machine.unwrap_or(&stand_in), cluster?)
    }

    fn identify(&mut self, machine: Option<&Machine>) {
        let status = &mut *self.status;
        if let Some(machine) = machine {
            remember_identity(status, machine);
        }
        // A Machine that is deleted while it provisions never gets its providerID copied over.
        if let Some(id) = self
            .world
            .infrastructure
            .field("/spec/providerID")
            .and_then(|id| id.as_str())
            && status.provider_id.is_empty()
        {
            id.clone_into(&mut status.provider_id);
        }
    }

    fn observe(&mut self, cluster: Option<&Cluster>, machine: Option<&Machine>) -> Action {
        let Some(machine) = machine else {
            self.end_open_steps(Outcome::Done, "", "");
            return self.finish();
        };
        let draining = machine.deletion_stage() <= capi::DeletionStage::Draining;
        if draining
            && cluster.is_some_and(|cluster| {
                gate::no_drain(self.world, self.status, cluster, machine, self.now).is_none()
            })
        {
            self.status.begin(Step::Drain, self.now);
            self.status.note(
                Step::Drain,
                "Observed",
                "Cluster API drains; offramp only previews",
            );
            return Action::Call(Call::Preview);
        }
        let step = if machine.deletion_stage() <= capi::DeletionStage::VolumeDetach {
            Step::VolumeWait
        } else {
            Step::InstanceDeletion
        };
        if self.status.step < step {
            self.end_open_steps(Outcome::Done, "", "");
            self.status.begin(step, self.now);
        }
        self.hold(capi::machine_blockers(machine, cluster))
    }

    fn hold(&mut self, blockers: Vec<Blocker>) -> Action {
        set_blockers(self.status, &blockers, blockers.len(), self.now);
        Action::Wait
    }

    fn waiting_for_cluster_api(&mut self, message: &str, remedy: &str) -> Action {
        let machine = ObjectRef::new("Machine", &self.spec.namespace, &self.spec.machine);
        self.hold(vec![
            Blocker::passing(BlockerReason::WaitingForClusterApi, machine, message)
                .with_remedy(remedy),
        ])
    }

    /// Whether tries have failed from `since` up to one that ended `limit` or more later.
    fn has_lasted(&self, since: Option<&MicroTime>, limit: Option<Duration>) -> bool {
        since
            .zip(limit)
            .zip(self.last_try)
            .is_some_and(|((since, limit), last)| time::elapsed(since.0, last) >= limit)
    }

    /// Credential errors never get here, and Cluster API has to agree.
    fn is_cut_off(&self, cluster: &Cluster) -> bool {
        cluster.is_probe_failing()
            && self.has_lasted(
                self.status.unreachable_since.as_ref(),
                self.timeouts.unreachable,
            )
    }

    fn end_open_steps(&mut self, outcome: Outcome, reason: &str, message: &str) {
        for step in self
            .status
            .steps
            .iter()
            .map(|record| record.name)
            .collect::<Vec<_>>()
        {
            self.status.end(step, outcome, reason, message, self.now);
        }
    }

    fn abandon(&mut self, reason: &str, message: &str) -> Action {
        self.end_open_steps(Outcome::Skipped, reason, message);
        self.finish()
    }

    fn finish(&mut self) -> Action {
        self.hold(Vec::new());
        self.status.step = Step::Finished;
        self.status
            .completion_time
            .get_or_insert(MicroTime(self.now));
        Action::Stop
    }
}

pub(super) fn remember_identity(status: &mut RemovalStatus, machine: &Machine) {
    if let Some(node) = machine.node_name() {
        node.clone_into(&mut status.node);
    }
    if !machine.spec.provider_id.is_empty() {
        status.provider_id.clone_from(&machine.spec.provider_id);
    }
}

pub(super) fn set_blockers(
    status: &mut RemovalStatus,
    blockers: &[Blocker],
    count: usize,
    now: Timestamp,
) {
    status.blockers = store_blockers(blockers, &status.blockers, now);
    status.blocker_count = count.try_into().unwrap_or(u32::MAX);
}
