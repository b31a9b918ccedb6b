//! Following drain from stage to stage: Draining, VolumeWait and LoadBalancerWait.
//!
//! This is the one place where a timeout is used up. Drain is sent the timeouts and the time used, and says
//! when one has run out. The orchestrator keeps count as well, for the next call.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::drain::v1::{DrainResponse, DrainStage};
use offramp_kinds::records::{Handover, Outcome, Reason, State, Step};
use offramp_kinds::time;

use super::Removal;
use super::calls::Interval;

impl Removal {
    /// Moves the removal to the stage that drain reports, and counts `interval` towards the timeouts.
    pub(super) fn follow_stage(&mut self, progress: &DrainResponse, interval: &Interval) {
        let now = self.clock.now;
        let pods_gone = progress
            .checkpoint
            .as_ref()
            .and_then(|checkpoint| time::from_proto(checkpoint.pods_gone_time?));
        if let Some(drain) = &mut self.status.drain {
            drain.pods_gone_time = pods_gone.map(MicroTime);
        }
        if progress.stage() == DrainStage::Evicting {
            self.pods_remain(interval.took);
            return;
        }

        // If the pods left during this interval, only the part after that was spent on volumes.
        let pods_gone = pods_gone.unwrap_or(now).min(now);
        let on_volumes = match self.state() {
            State::Draining => time::elapsed(pods_gone, now).min(interval.took),
            _ => interval.took,
        };
        self.used.drain += interval.took - on_volumes;
        let timed_out = |stage| {
            progress
                .stages
                .iter()
                .any(|it| it.stage() == stage && it.timed_out)
        };
        if timed_out(DrainStage::Evicting) {
            self.time_out_pods();
        }
        self.status.end(Step::Drain, Outcome::Done, pods_gone);
        self.status.begin(Step::VolumeWait, pods_gone);
        for left in progress.pods_left.iter().chain(&progress.volumes_left) {
            self.record_left(left);
        }

        if timed_out(DrainStage::WaitingForVolumes) {
            self.time_out_volumes();
        }
        if progress.stage() == DrainStage::WaitingForVolumes {
            self.volumes_remain(on_volumes);
            return;
        }
        // Fencing is allowed, but the Node was Ready when the call began, so the call carried no proof that the
        // instance is off. The Node has died since. The removal goes no further until the next call has sought a proof.
        if interval.fencing_check_skipped && !progress.node_ready {
            return;
        }
        self.end_volume_wait(progress);
        if progress.stage() == DrainStage::Drained {
            self.drained(progress);
            return;
        }
        self.status.take_up(Step::LoadBalancerWait, now);
        self.enter(State::LoadBalancerWait);
    }

    fn pods_remain(&mut self, worked: Duration) {
        self.used.drain += worked;
        // A pod may come to the Node after it was empty, so a Drain step that has ended is opened again.
        self.status.take_up(Step::Drain, self.clock.now);
        self.enter(State::Draining);
    }

    fn volumes_remain(&mut self, worked: Duration) {
        self.used.volume_wait += worked;
        // The volumes of an unreachable Node are not waited for. If the Node comes back, the step is opened again.
        self.status.take_up(Step::VolumeWait, self.clock.now);
        self.enter(State::VolumeWait);
    }

    fn time_out_pods(&mut self) {
        let message = "the Machine's own nodeDrainTimeoutSeconds is used up";
        self.status.end_because(
            Step::Drain,
            Outcome::TimedOut,
            Reason::DrainTimeout,
            message,
            self.clock.now,
        );
    }

    fn time_out_volumes(&mut self) {
        let message = "the Machine's own nodeVolumeDetachTimeoutSeconds is used up";
        self.status.end_because(
            Step::VolumeWait,
            Outcome::TimedOut,
            Reason::VolumeTimeout,
            message,
            self.clock.now,
        );
    }

    fn end_volume_wait(&mut self, progress: &DrainResponse) {
        let now = self.clock.now;
        let skipped = if self.excludes_volume_wait() {
            Some((
                Reason::Excluded,
                "the Machine is annotated to exclude the volume wait",
            ))
        } else if progress.node_unreachable && !progress.fenced {
            Some((
                Reason::NodeUnreachable,
                "the Node is unreachable, so nothing can unmount its volumes",
            ))
        } else {
            None
        };
        match skipped {
            Some((reason, message)) => {
                self.status
                    .end_because(Step::VolumeWait, Outcome::Skipped, reason, message, now)
            }
            None => self.status.end(Step::VolumeWait, Outcome::Done, now),
        }
    }

    fn drained(&mut self, progress: &DrainResponse) {
        self.status.node_checked_time = Some(self.clock.stamp());
        for step in self.status.open_steps() {
            self.status.end(step, Outcome::Done, self.clock.now);
        }
        // Cluster API would wait all over again for the pods and volumes that were left on purpose, so it is told to
        // skip those steps.
        let volumes_timed_out = self.status.outcome(Step::VolumeWait) == Some(Outcome::TimedOut);
        self.let_cluster_api_take_over(Handover {
            drained: true,
            exclude_drain: !progress.pods_left.is_empty(),
            exclude_volume_wait: volumes_timed_out || !progress.volumes_left.is_empty(),
        });
    }
}
