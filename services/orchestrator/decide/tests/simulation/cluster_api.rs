//! Cluster API: its probe of the workload API, and its passes over the deleting Machine.

use std::time::Duration;

use offramp_kinds::capi;

use crate::faults::Fault;
use crate::simulation::{Happening, Simulation};
use crate::world::{epoch, seconds, set_condition};

const PROBE_GRACE: Duration = seconds(55);

impl Simulation {
    pub fn cluster_api_pass(&mut self) {
        self.probe();
        let is_paused = self
            .world
            .cluster
            .as_ref()
            .is_none_or(|cluster| cluster.spec.paused);
        if self.world.machine.is_some() && !is_paused {
            self.reconcile_machine();
        }
        if self.world.machine.is_some() || self.time <= self.faults_end_at {
            let pause = self.between(1000, 8000);
            self.after(pause, Happening::ClusterApiPass);
        }
    }

    fn probe(&mut self) {
        let is_failing = self
            .world
            .link_cut_since
            .is_some_and(|since| self.time >= since + PROBE_GRACE);
        let Some(cluster) = &mut self.world.cluster else {
            return;
        };
        let status = if is_failing { "False" } else { "True" };
        if set_condition(
            &mut cluster.status.conditions,
            "RemoteConnectionProbe",
            status,
            "",
        ) {
            self.note(|| format!("Cluster API: RemoteConnectionProbe is {status}"));
            self.publish();
        }
    }

    fn reconcile_machine(&mut self) {
        self.report_node();
        let stage = self.next_stage();
        let conditions = &mut self.world.machine.as_mut().unwrap().status.conditions;
        if set_condition(conditions, "Deleting", "True", stage) {
            self.note(|| format!("Cluster API: {stage}"));
            self.publish();
        } else if stage == "WaitingForInfrastructureDeletion" {
            self.world
                .instance_stopped
                .get_or_insert(self.time + self.world.instance_lingers);
            self.world.has_infrastructure = false;
        }
        if stage == "DeletionCompleted" {
            // It gives up on the Node after 10 s.
            if self.world.link_cut_since.is_none() && !self.one_in(4) {
                self.world.has_node = false;
            }
            self.world.machine = None;
            self.publish();
        }
    }

    /// With the link cut, the Machine goes on showing the Node as it last was.
    fn report_node(&mut self) {
        if self.world.link_cut_since.is_some() {
            return;
        }
        let not_ready_for = self.node_not_ready_for();
        let (status, reason) = match not_ready_for {
            _ if !self.world.has_node => ("False", "NodeDeleted"),
            Some(_) => ("Unknown", "NodeReadyUnknown"),
            None => ("True", "NodeReady"),
        };
        let conditions = &mut self.world.machine.as_mut().unwrap().status.conditions;
        if set_condition(conditions, "NodeReady", status, reason) {
            let since = epoch() + self.time - not_ready_for.unwrap_or_default();
            conditions.last_mut().unwrap().last_transition_time = Some(since);
            self.publish();
        }
    }

    /// Every pass starts from the top.
    fn next_stage(&mut self) -> &'static str {
        if self.world.has_hook() || self.is_active(Fault::OtherHook) {
            return "WaitingForPreDrainHook";
        }
        let now = self.time;
        let is_node_ready = self.is_node_ready();
        let world = &mut self.world;
        let can_reach = world.link_cut_since.is_none();
        let has_expired = |started: &mut Option<Duration>, limit: Option<Duration>| {
            let started = *started.get_or_insert(now);
            limit.is_some_and(|limit| now >= started + limit)
        };
        if !world.has_annotation(capi::EXCLUDE_DRAIN)
            && !has_expired(&mut world.own_drain_started, world.drain_timeout)
        {
            if can_reach {
                world.evict(now);
            }
            if !can_reach || (world.has_node && !world.pods.is_empty()) {
                return "DrainingNode";
            }
        }
        if !world.has_annotation(capi::EXCLUDE_VOLUME_WAIT)
            && !has_expired(&mut world.own_volume_wait_started, world.volume_timeout)
            && (!can_reach || (is_node_ready && world.is_volume_attached(now)))
        {
            return "WaitingForVolumeDetach";
        }
        if world.has_infrastructure {
            "WaitingForInfrastructureDeletion"
        } else {
            "DeletionCompleted"
        }
    }
}
