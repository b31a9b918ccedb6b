//! Naming whatever holds a removal.
//!
//! Blockers are for people. They are worked out afresh at each step, and no decision reads them back. A drain that works
//! knows its own progress, and says itself when a wait has lasted too long. Every other blocker is timed as it is stored.

use std::time::Duration;

use jiff::Timestamp;
use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::records::{RemovalStatus, State, Step, follow_waits, store_blockers};
use offramp_kinds::{is_deleting, kubectl, marks, patience};

use super::{Facts, View, gate, instance, targets, terms};

/// A removal that has waited for 15 s must have a blocker. So after this long with nothing else to name, the wait
/// itself becomes one. The next step comes within 5 s, which is in time.
const NAME_WAIT_AFTER: Duration = Duration::from_secs(9);

#[derive(Default)]
pub(super) struct Blockers {
    /// Those of a service's last answer.
    listed: Vec<Blocker>,
    /// How many more the service counted than it listed.
    unlisted: usize,
    /// `listed` comes from a drain that works.
    are_timed: bool,
    /// When the hook was last seen on the Machine. Cluster API's time for its next move runs from then.
    last_hooked: Option<Timestamp>,
    /// The uptime since which the removal has had no blocker of any kind.
    unnamed_since: Option<Duration>,
}

impl Blockers {
    pub(super) fn set(&mut self, blockers: Vec<Blocker>, count: u32) {
        self.unlisted = (count as usize).saturating_sub(blockers.len());
        self.listed = blockers;
        self.are_timed = false;
    }

    pub(super) fn set_timed(&mut self, blockers: Vec<Blocker>, count: u32) {
        self.set(blockers, count);
        self.are_timed = true;
    }

    pub(super) fn set_failure(&mut self, failure: &Failure, facts: &Facts) {
        self.set(vec![failure.to_blocker(facts.machine_ref())], 1);
    }

    pub(super) fn listed(&self) -> &[Blocker] {
        &self.listed
    }

    pub(super) fn clear(&mut self) {
        self.set(Vec::new(), 0);
    }

    /// Keeps a service's stored blockers until its next answer, only so that what people see does not flicker.
    pub(super) fn resume(&mut self, status: &RemovalStatus) {
        use BlockerReason::*;
        let stored = status.blockers.iter().map(Blocker::from);
        self.set_timed(stored.collect(), status.blocker_count);
        let own = [
            MovedPodsNotReady,
            Paused,
            Hook,
            WaitingForClusterApi,
            InvalidConfiguration,
            PatchRefused,
        ];
        let is_own = |reason: BlockerReason| own.contains(&reason) || reason.is_deliberate_wait();
        self.listed.retain(|blocker| !is_own(blocker.reason()));
    }

    /// Puts into each remedy the command that ends the wait, which drain's own remedy does not have. These commands
    /// change only annotations, so they change nothing that a MachineDeployment or a topology would put back.
    pub(super) fn add_commands(&mut self, facts: &Facts) {
        use BlockerReason::*;
        if !facts.view.machine().is_some_and(is_deleting) {
            return;
        }
        let machine = facts.machine_ref();
        let force = |flags| kubectl::offramp("force", &machine, flags);
        // Somebody has seen which pods the deadline deletes, and has agreed. So these pods need nobody, nor do those
        // that wait for them.
        let is_forced = facts.view.machine().is_some_and(marks::pace::is_forced)
            && terms::has_own_deadline(&facts.view);
        let doomed = self
            .listed
            .iter()
            .filter(|it| is_forced && it.delete_time.is_some());
        let doomed = Vec::from_iter(doomed.filter_map(|it| it.object.clone()));
        for blocker in &mut self.listed {
            let remedy = &blocker.remedy;
            blocker.remedy = match blocker.reason() {
                EarlierPodsFirst if doomed.iter().any(|pod| blocker.is_about(pod)) => {
                    blocker.waiting_can_help = true;
                    "Wait.".to_owned()
                }
                _ if is_forced && blocker.delete_time.is_some() => {
                    blocker.waiting_can_help = true;
                    format!(
                        "Wait. To take the force back: {} Or: {remedy}",
                        force(&["--undo"])
                    )
                }
                ApiUnreachable => format!(
                    "Restore the link; a drain that has begun is not skipped. To let the Machine go anyway: {}",
                    capi::skip_drain_command(&machine)
                ),
                LoadBalancerWait => {
                    let cluster =
                        ObjectRef::new("Cluster", &facts.spec.namespace, &facts.spec.cluster);
                    let command = kubectl::remove_annotation(&cluster, marks::LOAD_BALANCER_WAIT);
                    format!("Wait. To end this wait for all of the Cluster's Machines: {command}")
                }
                VolumeAttached => {
                    let command = force(&["--skip-volume-wait"]);
                    format!("{remedy} To stop waiting, in the management cluster: {command}")
                }
                BudgetNeverAllows
                | MultipleBudgets
                | BudgetHeldByUnhealthyPods
                | ReplacementRefused
                | ReplacementUnschedulable => {
                    let command = force(&[]);
                    format!("{remedy} Or: As a last resort, in the management cluster: {command}")
                }
                _ => continue,
            };
        }
    }

    /// None unless the removal waits on a service.
    pub(super) fn of_service(&self, facts: &Facts, status: &RemovalStatus) -> Option<Vec<Blocker>> {
        let mut blockers = waits_on_service(facts, status).then(Vec::new)?;
        if !self.listed.is_empty() && status.state() == State::Draining {
            blockers.extend(terms::ignored_remedies(&facts.view));
        }
        blockers.extend_from_slice(&self.listed);
        let Some(machine) = facts
            .view
            .machine()
            .filter(|_| gate::watches_cluster_api(facts, status))
        else {
            return Some(blockers);
        };
        // Cluster API's own words stand in where the preview names nothing, and its hooks come before any pod.
        let mut all = capi::machine_blockers(machine, facts.view.cluster());
        all.retain(|it| blockers.is_empty() || it.reason() == BlockerReason::Hook);
        all.extend(capi::since_last_progress(blockers, machine));
        Some(all)
    }

    /// Puts what holds the removal now into its status.
    pub(super) fn store(
        &mut self,
        mut blockers: Vec<Blocker>,
        facts: &Facts,
        status: &mut RemovalStatus,
    ) {
        let uptime = facts.clock.uptime();
        if facts.view.has_hook() {
            self.last_hooked = Some(facts.now());
        } else {
            let date = |it: Blocker| match it.since {
                Some(_) if it.waiting_can_help => patience::not_before(it, self.last_hooked),
                _ => it,
            };
            blockers = blockers.into_iter().map(date).collect();
        }
        if !blockers.is_empty() || status.state() == State::Finished {
            self.unnamed_since = None;
        } else if uptime >= *self.unnamed_since.get_or_insert(uptime) + NAME_WAIT_AFTER {
            blockers.push(unexplained_wait(facts, status));
        }
        let unlisted = Some(self.unlisted).filter(|_| waits_on_service(facts, status));
        let count = blockers.len() + unlisted.unwrap_or(0);
        status.blocker_count = count.try_into().unwrap_or(u32::MAX);
        // `brake::blockers` has already applied the patience of `MovedPodsNotReady`.
        let is_timed = |it: &Blocker| {
            (self.are_timed && self.listed.contains(it))
                || it.reason() == BlockerReason::MovedPodsNotReady
        };
        status.blockers = store_blockers(&blockers, &status.blockers, is_timed, facts.now());
        follow_waits(&mut status.waits, &blockers, facts.now());
    }
}

/// Whether the removal waits on a service, rather than on something that the view shows.
fn waits_on_service(facts: &Facts, status: &RemovalStatus) -> bool {
    match status.state() {
        State::Checking | State::Draining | State::VolumeWait | State::LoadBalancerWait => true,
        State::TakingBack => true,
        State::NodeDeletion => status.outcome(Step::NodeDeletion).is_none(),
        State::Observing | State::InstanceDeletion => gate::watches_cluster_api(facts, status),
        // Until the hook is off, the hook is what holds the Machine, and not the surges.
        State::CleanUp => status.surging && !facts.view.has_hook(),
        _ => false,
    }
}

/// For a removal that waits for Cluster API, or for its pause to end.
pub(super) fn of_cluster_api(facts: &Facts, state: State) -> Vec<Blocker> {
    let waiting = |message: &str, remedy: &str| {
        let reason = BlockerReason::WaitingForClusterApi;
        vec![Blocker::passing(reason, facts.machine_ref(), message).with_remedy(remedy)]
    };
    match (state, facts.view.cluster(), facts.view.machine()) {
        (State::Paused, Some(cluster), machine) => {
            // A paused Cluster also holds a removal whose Machine has gone.
            let mut stand_in = Machine::default();
            stand_in.metadata.namespace = Some(facts.spec.namespace.clone());
            stand_in.metadata.name = Some(facts.spec.machine.clone());
            Vec::from_iter(capi::paused_blocker(machine.unwrap_or(&stand_in), cluster))
        }
        (State::Pending, Some(_), _) => waiting(
            "the control plane's object cannot be read, so Cluster API has to say whether a drain is due",
            "Let the orchestrator get the object in the Cluster's spec.controlPlaneRef.",
        ),
        (_, cluster, Some(machine)) => capi::machine_blockers(machine, cluster),
        (_, _, None) => waiting(
            &instance::infrastructure_may_remain(facts),
            "Make sure that the instance is gone, then run kubectl offramp delete-node.",
        ),
    }
}

pub(super) fn other_hooks(view: &View, is_paced: bool) -> Vec<Blocker> {
    let hooks = view
        .machine()
        .map(|it| capi::hook_blockers(it, capi::PRE_DRAIN_HOOKS));
    let mut hooks = hooks.unwrap_or_default();
    for hook in hooks.iter_mut().filter(|_| is_paced) {
        hook.message += ", and offramp's stays too, because its drain is paced";
    }
    hooks
}

fn unexplained_wait(facts: &Facts, status: &RemovalStatus) -> Blocker {
    const READ_LOG: &str = "If this lasts, read the log of offramp-drain.";
    let (message, remedy) = match status.state() {
        State::CleanUp if waits_on_service(facts, status) => (
            "drain has not yet said that no pod is left isolated",
            READ_LOG,
        ),
        State::Pending if status.ahead => (
            "offramp's mark does not show on the Machine yet",
            "If this lasts, check the management API, and look for a webhook that takes the mark off.",
        ),
        State::CleanUp => (
            "offramp's patch of the Machine has not taken effect yet",
            "If this lasts, check the management API, and look for a webhook that puts the hook back.",
        ),
        _ if targets::is_under_way(status) => (
            "infra-teardown has not answered yet",
            "If this lasts, read the log of offramp-infra-teardown.",
        ),
        State::NodeDeletion => (
            "node-deletion has not answered yet",
            "If this lasts, read the log of offramp-node-deletion.",
        ),
        _ => ("drain has not said what holds the Node", READ_LOG),
    };
    let reason = BlockerReason::ServiceFailing;
    Blocker::passing(reason, facts.machine_ref(), message).with_remedy(remedy)
}
