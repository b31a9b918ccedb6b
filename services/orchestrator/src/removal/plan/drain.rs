//! The steps under offramp's hook: other hooks, the drain and the volume wait.

use std::time::Duration;

use kube::ResourceExt;
use offramp::BlockerReason;
use offramp_kinds::capi::{self, Cluster, DeletionStage, Machine};
use offramp_kinds::records::{Handover, Outcome, Step};
use offramp_kinds::{marks, time};

use super::{Action, Call, DRAIN_FAILING, DrainTerms, HOOK_OUTSTAYED, Plan, gate};
use crate::records::extend_capped;

pub(super) const CLUSTER_UNREACHABLE: &str = "ClusterUnreachable";

impl Plan<'_> {
    pub(super) fn before_handover(&mut self, cluster: &Cluster, machine: &Machine) -> Action {
        let no_hook = (!marks::has_hook(machine)).then_some((
            "NotHeld",
            "offramp's hook is not on the Machine, so Cluster API drains it",
        ));
        if let Some((reason, message)) =
            gate::no_drain(self.world, self.status, cluster, machine, self.now).or(no_hook)
        {
            return self.hand_over(Outcome::Skipped, reason, message, Handover::default());
        }
        if gate::has_control_plane(self.world).is_none()
            && machine.deletion_stage() != DeletionStage::PreDrainHooks
        {
            return self.waiting_for_cluster_api(
                "the control plane's object cannot be read, so Cluster API has to say whether a drain is due",
                "Let the orchestrator get the object in the Cluster's spec.controlPlaneRef.",
            );
        }
        self.other_hooks(machine)
            .or_else(|| self.give_up(cluster, machine))
            .unwrap_or_else(|| self.drain(cluster, machine))
    }

    fn other_hooks(&mut self, machine: &Machine) -> Option<Action> {
        let mut hooks = capi::hook_blockers(machine, capi::PRE_DRAIN_HOOKS);
        if hooks.is_empty() {
            if self.status.find(Step::OtherHooks).is_some() {
                self.status
                    .end(Step::OtherHooks, Outcome::Done, "", "", self.now);
            }
            return None;
        }
        self.status.begin(Step::OtherHooks, self.now);
        // Timed from when offramp first waited for one: a hook may also appear in mid-drain.
        hooks.iter_mut().for_each(|hook| hook.since = None);
        self.hold(hooks);
        let since = self
            .status
            .blockers
            .iter()
            .filter_map(|blocker| Some(blocker.since.as_ref()?.0))
            .min()?;
        Some(
            match self
                .timeouts
                .fallback
                .filter(|limit| time::elapsed(since, self.now) >= *limit)
            {
                None => Action::Wait,
                Some(limit) => {
                    let message = format!(
                        "another pre-drain hook has stayed for {}; Cluster API drains once it is gone",
                        time::brief(limit)
                    );
                    self.hand_over(
                        Outcome::FellBack,
                        HOOK_OUTSTAYED,
                        &message,
                        Handover::default(),
                    )
                }
            },
        )
    }

    fn give_up(&mut self, cluster: &Cluster, machine: &Machine) -> Option<Action> {
        let cause = self
            .status
            .blockers
            .first()
            .map(|blocker| blocker.message.clone())
            .unwrap_or_default();
        // offramp's own outage must not use up the Machine's time, and so let it go undrained.
        let out_of_time = self
            .time_left(Step::Drain, machine.drain_timeout())
            .is_some_and(|left| left.is_zero());
        let outage_used_it = out_of_time
            && self.status.failing_since.is_some()
            && self.status.outcome(Step::Drain).is_none();
        if outage_used_it
            || self.has_lasted(self.status.failing_since.as_ref(), self.timeouts.fallback)
        {
            let message =
                format!("calls to drain keep failing, so Cluster API goes on alone: {cause}");
            return Some(self.hand_over(
                Outcome::FellBack,
                DRAIN_FAILING,
                &message,
                Handover::default(),
            ));
        }

        let pods_expired = self.expire(Step::Drain, machine.drain_timeout(), "DrainTimeout");
        let volumes_over = self.expire(Step::VolumeWait, machine.volume_timeout(), "VolumeTimeout")
            || machine
                .annotations()
                .contains_key(capi::EXCLUDE_VOLUME_WAIT);
        let pods_over = pods_expired
            || self
                .status
                .drain
                .as_ref()
                .is_some_and(|drain| drain.pods_gone_time.is_some());
        // Cut off midway, its pods still run, and the fault may be in our own network.
        let midway = self.status.drain.is_some() && !pods_over;
        let nothing_left_to_ask =
            pods_over && volumes_over && self.status.unreachable_since.is_some();
        if nothing_left_to_ask || (self.is_cut_off(cluster) && !midway) {
            let message = format!(
                "the Machine goes without it, because the workload API is unreachable: {cause}"
            );
            let terms = Handover {
                drained: false,
                exclude_drain: true,
                exclude_volume_wait: true,
            };
            return Some(self.hand_over(Outcome::Skipped, CLUSTER_UNREACHABLE, &message, terms));
        }
        None
    }

    /// Cluster API's own clocks do not run under a hook, so offramp keeps them.
    fn expire(&mut self, step: Step, limit: Option<Duration>, reason: &str) -> bool {
        let Some(limit) = limit.filter(|_| {
            self.time_left(step, limit)
                .is_some_and(|left| left.is_zero())
        }) else {
            return false;
        };
        if self.status.outcome(step).is_none() {
            self.status.end(
                step,
                Outcome::TimedOut,
                reason,
                &format!("the Machine's own limit of {} expired", time::brief(limit)),
                self.now,
            );
            self.status.begin(Step::VolumeWait, self.now);
            let attached = self
                .status
                .blockers
                .iter()
                .filter(|blocker| blocker.reason == BlockerReason::VolumeAttached.label());
            let volumes: Vec<_> = attached.map(|blocker| blocker.object.clone()).collect();
            extend_capped(&mut self.status.left, volumes);
        }
        true
    }

    fn time_left(&self, step: Step, limit: Option<Duration>) -> Option<Duration> {
        let spent = self
            .status
            .started(step)
            .map(|start| time::elapsed(start, self.now))
            .unwrap_or_default();
        Some(limit?.saturating_sub(spent))
    }

    fn drain(&mut self, cluster: &Cluster, machine: &Machine) -> Action {
        self.status.begin(Step::Drain, self.now);
        // The preview shows that the cluster answers, and lets the record say "begun" before any pod is touched.
        if self.status.drain.is_none() {
            return Action::Call(Call::Preview);
        }
        let (pods, volumes) = (
            self.time_left(Step::Drain, machine.drain_timeout()),
            self.time_left(Step::VolumeWait, machine.volume_timeout()),
        );
        Action::Call(Call::Drain(DrainTerms {
            leave_remaining_pods: pods.is_some_and(|left| left.is_zero()),
            skip_volume_wait: volumes.is_some_and(|left| left.is_zero())
                || machine
                    .annotations()
                    .contains_key(capi::EXCLUDE_VOLUME_WAIT),
            override_pdbs_after: marks::duration(cluster, marks::OVERRIDE_PDBS_AFTER)
                .ok()
                .flatten(),
            may_fence: offramp_kinds::is_true(cluster, marks::FENCING),
            answer_within: pods
                .into_iter()
                .chain(volumes)
                .filter(|left| !left.is_zero())
                .min(),
        }))
    }

    pub(super) fn hand_over(
        &mut self,
        outcome: Outcome,
        reason: &str,
        message: &str,
        terms: Handover,
    ) -> Action {
        self.end_open_steps(outcome, reason, message);
        for step in [Step::Drain, Step::VolumeWait] {
            self.status.end(step, outcome, reason, message, self.now);
        }
        self.status.handover = Some(terms);
        (self.status.failing_since, self.status.unreachable_since) = (None, None);
        self.after_handover()
    }
}
