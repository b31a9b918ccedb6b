//! The truth about a pool: its Machines with their Nodes and records, Cluster API, and drain.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use offramp::drain::v1::{
    CheckMovedPodsResponse, DrainHealth, DrainResponse, DrainStage, HoldStage, PlannedPod,
    PodAction, PreviewDrainResponse,
};
use offramp::node_deletion::v1::{DeleteNodeResponse, NodeOutcome};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_decide::Lookup;
use offramp_decide::node_drain::{Answer, DrainCall};
use offramp_decide::queue::Turn;
use offramp_decide::removal::{Call, Event, View};
use offramp_kinds::capi::{Cluster, DEPLOYMENT_NAME_LABEL, Machine, MachineDeployment};
use offramp_kinds::marks::{self, ahead, pace};
use offramp_kinds::records::RemovalStatus;
use offramp_kinds::{Decoded, time};

use super::rollout::Rollout;
use crate::faults::OTHER_HOOK;
use crate::services::pod_ref;
use crate::world::{epoch, seconds, set_annotation, set_condition};

/// The model starts at 08:00 UTC.
const WINDOWS: &str = "08:03-08:04, 08:10-20:00";
const OPEN: [Range<u64>; 2] = [180..240, 600..43_200];
/// For a Machine that is not deleted yet.
pub const NEVER: u64 = u64::MAX;
/// Enough for each task to run, and for its writes to be repeated.
const TIME_TO_ACT: u64 = 40;
const DEPLOYMENT: &str = "pool";
/// What a timeout allows beyond the drain's own work, for calls that are under way. It leaves no room for the time in
/// the queue or on hold.
const TIMEOUT_SLACK: u64 = 30;

pub struct Pool {
    pub random: fastrand::Rng,
    pub second: u64,
    pub limit: usize,
    pub cluster: Arc<Decoded<Cluster>>,
    /// Of a rollout's Machines. Without one, of some of the Machines.
    pub deployment: Arc<Decoded<MachineDeployment>>,
    pub deployment_limit: usize,
    pub rollout: Option<Rollout>,
    settle_timeout: u64,
    pub members: Vec<Member>,
    pub drain_down: Range<u64>,
    leader_down: Vec<Range<u64>>,
    /// Every Node is Ready=Unknown, for less than it takes to count as failed.
    flap: Range<u64>,
}

#[derive(Default)]
pub struct Member {
    pub name: String,
    pub deleted: u64,
    pub held: Range<u64>,
    /// Another pre-drain hook stays until this second.
    pub other_hook_until: u64,
    pub is_in_deployment: bool,
    /// Of the removal's hold on the Node.
    pub hold: HoldStage,
    /// How many seconds of draining a full Node needs, and how many more its pods need now.
    work: u64,
    work_left: u64,
    /// The second of the last message of a drain's stream.
    last_message: u64,
    /// How long the moved pods take to be Ready.
    start_takes: u64,
    pub cordoned: Option<u64>,
    emptied: Option<u64>,
    /// When the Node was last emptied by offramp. It may have been given back since.
    moved: Option<u64>,
    termination_left: u64,
    is_left_to_cluster_api: bool,
    /// None once it is gone.
    pub machine: Option<Machine>,
    pub status: Option<RemovalStatus>,
}

impl Member {
    pub fn is_finished(&self) -> bool {
        self.status.as_ref().is_some_and(RemovalStatus::is_finished)
    }

    pub fn is_marked(&self) -> bool {
        self.machine.as_ref().is_some_and(ahead::is_marked)
    }

    pub fn delete(&mut self, second: u64) {
        self.deleted = second;
        self.machine.as_mut().unwrap().metadata.deletion_timestamp =
            Some(Time(epoch() + seconds(second)));
    }

    fn drain_for(&mut self, seconds: u64, now: u64) {
        self.cordoned.get_or_insert(now);
        self.work_left = self.work_left.saturating_sub(seconds);
        if self.work_left == 0 && self.emptied.is_none() {
            self.emptied = Some(now);
            // Nobody sees which pods Cluster API has moved, so after a fall-back only the drain itself counts.
            self.moved = Some(now).filter(|_| !self.is_left_to_cluster_api);
        }
    }

    /// A Node that is given back fills again at once.
    fn mark_node(&mut self, stage: HoldStage, now: u64) {
        if self.hold == HoldStage::Draining && stage == HoldStage::Unspecified && self.deleted > now
        {
            (self.cordoned, self.emptied, self.work_left) = (None, None, self.work);
        }
        self.hold = stage;
    }

    fn cluster_api_pass(&mut self, now: u64) {
        let Some(machine) = &self.machine else { return };
        let stage = if marks::has_hook(machine) || now < self.other_hook_until {
            "WaitingForPreDrainHook"
        } else if self.emptied.is_none() {
            self.is_left_to_cluster_api = true;
            self.drain_for(1, now);
            "DrainingNode"
        } else if self.termination_left > 0 {
            self.termination_left -= 1;
            "WaitingForInfrastructureDeletion"
        } else {
            "DeletionCompleted"
        };
        let conditions = &mut self.machine.as_mut().unwrap().status.conditions;
        let has_changed = set_condition(conditions, "Deleting", "True", stage);
        if !has_changed && stage == "DeletionCompleted" {
            self.machine = None;
        }
    }
}

impl Pool {
    pub fn generate(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let limit = random.usize(1..=3);
        let mut cluster = Cluster::default();
        cluster
            .labels_mut()
            .insert(marks::MODE.into(), "manage".into());
        set_annotation(
            &mut cluster,
            pace::MAX_CONCURRENT_DRAINS,
            Some(&limit.to_string()),
        );
        set_annotation(
            &mut cluster,
            pace::DRAIN_WINDOW,
            random.bool().then_some(WINDOWS),
        );
        let settle_timeout = random.choice([NEVER, NEVER, 300]).unwrap();
        set_annotation(
            &mut cluster,
            pace::SETTLE_TIMEOUT,
            (settle_timeout != NEVER).then_some("5m"),
        );
        let (mut deployment, deployment_limit) =
            (MachineDeployment::default(), random.usize(1..=4));
        set_annotation(
            &mut deployment,
            pace::MAX_CONCURRENT_DRAINS,
            Some(&deployment_limit.to_string()),
        );
        let count = random.usize(3..=8);
        let rollout = random.bool().then(|| Rollout::generate(count, &mut random));
        let members = (0..count).map(|index| new_member(index, rollout.is_some(), &mut random));
        let members = members.collect();
        let leader_down = (0..random.u32(0..=12)).map(|_| period(&mut random, 1, 700, 40));
        Self {
            leader_down: leader_down.collect(),
            drain_down: period(&mut random, 5, 400, 400),
            flap: period(&mut random, 2, 200, 110),
            cluster: Arc::new(cluster.into()),
            deployment: Arc::new(deployment.into()),
            deployment_limit,
            rollout,
            settle_timeout,
            second: 0,
            limit,
            members,
            random,
        }
    }

    pub fn now(&self) -> Timestamp {
        epoch() + seconds(self.second)
    }

    pub fn is_leaderless(&self) -> bool {
        self.leader_down.iter().any(|it| it.contains(&self.second))
    }

    /// Whether `is_so` has held for long enough, with a leader and a drain service to act on it.
    pub fn has_worked_throughout(&self, is_so: &dyn Fn(u64) -> bool) -> bool {
        let is_down = |second: &u64| {
            self.leader_down
                .iter()
                .chain([&self.drain_down])
                .any(|it| it.contains(second))
        };
        self.second >= TIME_TO_ACT
            && (self.second - TIME_TO_ACT..=self.second).all(|it| is_so(it) && !is_down(&it))
    }

    pub fn needs_slot(&self, member: &Member) -> bool {
        let settling = member.start_takes.min(self.settle_timeout);
        (member.cordoned.is_some() && member.emptied.is_none())
            || member.moved.is_some_and(|it| self.second < it + settling)
    }

    /// Nothing is left to do. A Machine that stays has no mark and no open record.
    pub fn is_over(&self) -> bool {
        let is_taken_back = self
            .rollout
            .as_ref()
            .is_some_and(|it| it.is_taken_back(self.second));
        self.members.iter().all(|it| match it.deleted {
            NEVER => is_taken_back && !it.is_marked() && (it.status.is_none() || it.is_finished()),
            _ => it.machine.is_none() && it.is_finished(),
        })
    }

    pub fn pass_second(&mut self) {
        self.second += 1;
        self.roll_out();
        let now = self.second;
        for member in &mut self.members {
            if let Some(machine) = &mut member.machine {
                set_annotation(
                    machine,
                    pace::HOLD,
                    member.held.contains(&now).then_some("true"),
                );
                set_annotation(
                    machine,
                    OTHER_HOOK,
                    (now < member.other_hook_until).then_some(""),
                );
            }
            if member.deleted <= now {
                member.cluster_api_pass(now);
            }
        }
    }

    pub fn view(&self, index: usize, turn: Turn) -> View {
        let machine = self.members[index].machine.clone();
        let live = machine
            .as_ref()
            .filter(|_| self.members[index].deleted == NEVER);
        View {
            verdict: live.map(|it| self.plan().verdict(it)).unwrap_or_default(),
            pool: self.members[index]
                .is_in_deployment
                .then(|| self.deployment.clone()),
            cluster: Some(self.cluster.clone()),
            infrastructure_reported_gone: machine.is_none(),
            machine: machine.map(|machine| Arc::new(machine.into())),
            has_live_control_plane_machine: true,
            control_plane: Lookup::Missing,
            turn,
            ..View::default()
        }
    }

    /// Called when a removal first decides that its drain begins, and when it leaves that to Cluster API.
    pub fn check_window(&self) {
        let has_windows = self.cluster.annotations().contains_key(pace::DRAIN_WINDOW);
        let is_open = OPEN.iter().any(|open| open.contains(&self.second));
        assert!(
            is_open || !has_windows,
            "a drain begins at second {}",
            self.second
        );
    }

    /// A second's work on the call. Any event but a drain's progress ends it.
    pub fn serve(&mut self, index: usize, call: &Call) -> Event {
        let now = self.second;
        let member = &mut self.members[index];
        let health = match self.drain_down.contains(&now) {
            true => Err(Failure::new(ErrorReason::Unspecified, "connection refused")),
            false => Ok(()),
        };
        match call {
            Call::Preview(_) => {
                let not_ready_for = self
                    .flap
                    .contains(&now)
                    .then(|| seconds(now - self.flap.start));
                Event::PreviewAnswered(health.map(|()| preview(member, not_ready_for)))
            }
            Call::ListNodes(_) => Event::NodesListed(health.map(|()| Default::default())),
            Call::MarkNode(request) => Event::NodeMarked(
                health.map(|()| member.mark_node(request.hold.as_ref().unwrap().stage(), now)),
            ),
            Call::Drain(DrainCall::Stream { .. }) if health.is_err() => {
                Event::DrainAnswered(Answer::Ended(health))
            }
            Call::Drain(DrainCall::Stream { request, .. }) => {
                let mut checkpoint = request.checkpoint.clone().unwrap();
                let used = checkpoint.evicting_time.as_mut().unwrap();
                let began = time::from_proto(request.caller_time.unwrap()).unwrap();
                let open_for = time::elapsed(began, epoch() + seconds(now)).as_secs();
                used.seconds += open_for as i64;
                let limit = request.settings.unwrap().drain_timeout;
                assert_eq!(
                    limit.is_some(),
                    member.deleted <= now,
                    "a timeout runs only from the deletion"
                );
                assert!(
                    limit.is_none_or(|it| used.seconds < it.seconds),
                    "waiting used up a timeout"
                );
                assert!(
                    limit.is_some() || member.hold == HoldStage::Draining,
                    "a Node that is in service is drained ahead"
                );
                assert!(!member.held.contains(&now), "a held Machine is drained");
                // Drain works even in the seconds that a slow task skips. So it has worked since its last message, or,
                // in a new stream, since the second in which that was opened.
                let worked = (now - member.last_message).min(open_for + 1);
                member.drain_for(worked, now);
                member.last_message = now;
                Event::DrainAnswered(Answer::Progress(Box::new(DrainResponse {
                    checkpoint: Some(checkpoint),
                    ..progress(member)
                })))
            }
            Call::Drain(DrainCall::CheckMovedPods(request)) => {
                let is_ready = member.moved.is_none_or(|it| now >= it + member.start_takes);
                let answer = CheckMovedPodsResponse {
                    waiting: if is_ready {
                        Vec::new()
                    } else {
                        request.pods.clone()
                    },
                    ..Default::default()
                };
                Event::DrainAnswered(Answer::MovedPodsChecked(health.map(|()| answer)))
            }
            Call::DeleteNode { .. } => Event::DeleteNodeAnswered(Ok(DeleteNodeResponse {
                outcome: NodeOutcome::AlreadyGone.into(),
                ..Default::default()
            })),
            Call::Drain(DrainCall::EndSurges(_)) => panic!("nothing surges here"),
            Call::ListTargets(_) => panic!("nothing waits for targets here"),
        }
    }
}

/// A random range of seconds, one time in `chances`. Otherwise an empty range.
pub fn period(
    random: &mut fastrand::Rng,
    chances: u32,
    latest_start: u64,
    longest: u64,
) -> Range<u64> {
    let start = random.u64(..latest_start);
    match random.u32(..chances) {
        0 => start..start + random.u64(1..longest),
        _ => 0..0,
    }
}

fn new_member(index: usize, is_in_rollout: bool, random: &mut fastrand::Rng) -> Member {
    let name = format!("{}-{index}", random.lowercase());
    let deleted = random.choice([1, 1, 1, 2, 30, 200]).unwrap();
    let work_left = random.u64(1..60);
    let mut machine = Machine::default();
    machine.metadata.name = Some(name.clone());
    machine.metadata.uid = Some(name.clone());
    machine.status.node_ref = serde_json::from_value(serde_json::json!({"name": name})).unwrap();
    let is_in_deployment = is_in_rollout || random.bool();
    machine
        .labels_mut()
        .extend(is_in_deployment.then(|| (DEPLOYMENT_NAME_LABEL.into(), DEPLOYMENT.into())));
    machine.spec.provider_id = format!("model://{name}");
    machine.spec.deletion.node_drain_timeout_seconds = (work_left + TIMEOUT_SLACK) as i32;
    set_annotation(&mut machine, marks::HOOK, Some(""));
    let other_hook_until = period(random, 8, 300, 300).end;
    set_annotation(
        &mut machine,
        OTHER_HOOK,
        (deleted < other_hook_until).then_some(""),
    );
    let mut member = Member {
        is_in_deployment,
        work: work_left,
        termination_left: if is_in_rollout { 30 } else { 0 },
        other_hook_until,
        held: period(random, 8, 300, 300),
        start_takes: random.choice([0, 5, 5, 30, 30, 1000]).unwrap(),
        machine: Some(machine),
        name,
        deleted: NEVER,
        work_left,
        ..Member::default()
    };
    if !is_in_rollout {
        member.delete(deleted);
    }
    member
}

fn preview(member: &Member, not_ready_for: Option<Duration>) -> PreviewDrainResponse {
    let pod = PlannedPod {
        pod: Some(pod_ref(&member.name)),
        owner: Some(ObjectRef::new("Deployment", "shop", "web")),
        action: PodAction::Evict.into(),
        ..Default::default()
    };
    PreviewDrainResponse {
        node: member.name.clone(),
        pods: Vec::from_iter(member.emptied.is_none().then_some(pod)),
        api_reached: true,
        node_ready: not_ready_for.is_none(),
        node_unreachable: not_ready_for.is_some(),
        not_ready_for: not_ready_for.map(Into::into),
        ..Default::default()
    }
}

fn progress(member: &Member) -> DrainResponse {
    let held = Blocker::passing(BlockerReason::BudgetSpent, pod_ref(&member.name), "held");
    let (stage, blockers) = match member.emptied {
        Some(_) => (DrainStage::Drained, Vec::new()),
        None => (DrainStage::Evicting, vec![held]),
    };
    DrainResponse {
        stage: stage.into(),
        health: DrainHealth::Working.into(),
        blockers,
        api_reached: true,
        node_ready: true,
        ..Default::default()
    }
}
