//! A maintenance, as a state machine: which Nodes are out, whose turn it is, and when one is back.
//!
//! Its state is in its holds on the Nodes, so any run can carry on. The owner makes the calls that
//! [`Maintenance::step`] returns, gives each answer to [`Maintenance::hear`], and steps again. This guarantees:
//!
//! 1. A Node that is in service is taken out only while the limit has room for it. `turns` says how.
//! 2. A Node is labelled as drained only after a drain has found it empty, and it has been out ever since.
//! 3. A Node keeps its slot until it is Ready and the moved pods are, even if it is deleted meanwhile.
//! 4. While it is not complete, it works on a Node or names a blocker.
//!
//! Each write names the version of the Node that it was decided on, so a stale view only costs a conflict.

mod blockers;
mod commands;
mod member;
mod messages;
mod object;
mod pool;
mod stages;
mod status;
#[cfg(test)]
mod tests;
mod turns;
mod work;

use std::time::Duration;

use jiff::Timestamp;
pub use messages::{Action, Answer, Call, Goal, Lane, News, Situation, Spec};
pub use object::read_object;
use offramp::drain::v1::{Hold, HoldStage, ListNodesRequest, RestoreNodesRequest};
use offramp::{Blocker, ErrorReason, Failure};
use offramp_kinds::records::{MaintenancePhase as Phase, MaintenanceStatus};
pub use status::{finish, set_blockers};
pub use turns::{is_out_anyway, order_of_turns, slots};

use self::commands::{Commands, WATCH_FOR_HEARTBEAT};
use self::pool::Pool;
use self::turns::Turns;
use crate::caller::{Caller, PAUSE_AFTER_FAILURE};
use crate::{Clock, node_drain};

const MARKS_AT_ONCE: usize = 16;
/// A listing comes from a watch, so it costs the cluster nothing. Its answer grows with the pool, and so does the pause.
const PAUSE_BETWEEN_LISTINGS: Duration = Duration::from_millis(500);
const PAUSE_FOR_EACH_NODE: Duration = Duration::from_millis(1);
const PAUSE_WHILE_IDLE: Duration = Duration::from_secs(4);
const PAUSE_AFTER_WRITE: Duration = Duration::from_millis(50);

pub struct Maintenance {
    spec: Spec,
    clock: Clock,
    pool: Pool,
    commands: Commands,
    caller: Caller<Purpose>,
    /// Why the last listing or restoration did not succeed.
    failure: Option<Failure>,
    /// What the last restoration left. None until one has been answered.
    unrestored: Option<Vec<Blocker>>,
    /// The Nodes that need a slot in their Cluster's queue.
    wanted: Vec<String>,
    status: MaintenanceStatus,
    news: Vec<News>,
}

#[derive(Clone, PartialEq)]
enum Purpose {
    List,
    Restore,
}

/// What the parts decide from in one step.
struct Context<'a> {
    spec: &'a Spec,
    goal: Goal,
    clock: &'a Clock,
}

impl Maintenance {
    /// `saved` adds what no Node can say: that one was deleted while it was out, and that the holds are being cleared.
    pub fn resume(spec: Spec, saved: MaintenanceStatus, jitter: f64) -> Self {
        Self {
            spec,
            clock: Clock::with_jitter(jitter),
            pool: Pool::resume(&saved),
            commands: Commands::default(),
            caller: Caller::default(),
            failure: None,
            unrestored: None,
            wanted: Vec::new(),
            status: saved,
            news: Vec::new(),
        }
    }

    /// Its name, its task, its cluster and its selection must stay the same.
    pub fn set_spec(&mut self, spec: Spec) {
        self.spec = spec;
    }

    pub fn step(&mut self, situation: &Situation, now: Timestamp) -> Vec<Action> {
        self.clock.advance(now);
        let mut actions = Vec::new();
        if self.status.phase.is_final() {
            return actions;
        }
        if situation.goal == Goal::End && self.status.phase != Phase::Finishing {
            self.status.phase = Phase::Restoring;
        }
        let is_watching = self.pool.has_others_command(&self.spec)
            && self.clock.uptime() < self.pool.first_listed_at() + WATCH_FOR_HEARTBEAT;
        // Under `End` no Node is worked on. Only the phase says whether the holds are cleared too.
        let goal = match situation.goal {
            _ if self.is_clearing() || self.pool.is_taken_over() || is_watching => Goal::End,
            _ if self.commands.has_failed() => Goal::Stop,
            goal => goal,
        };
        let context = Context {
            spec: &self.spec,
            goal,
            clock: &self.clock,
        };
        self.pool.forget_absent(&self.spec.gone_nodes);
        for member in self.pool.members_mut() {
            member.step_work(&context, &mut actions);
            self.commands
                .step(member, &context, &mut actions, &mut self.news);
            if let Some(hold) = stages::heartbeat(member, &self.commands, &context)
                .filter(|_| member.may_be_marked(&self.clock))
            {
                actions.extend(member.mark(&self.spec, self.spec.name.clone(), hold));
            }
        }

        let mut turns = Turns::default();
        if goal != Goal::End && self.pool.is_ready(&self.spec) {
            let mut marks = self.own_marks(&context);
            turns = Turns::decide(&self.pool, situation, &context);
            marks.splice(0..0, turns.marks.drain(..));
            let room = MARKS_AT_ONCE.saturating_sub(
                self.pool
                    .members()
                    .filter(|it| it.is_being_marked())
                    .count(),
            );
            for (node, request, hold) in marks.into_iter().take(room) {
                actions.extend(
                    self.pool
                        .member_mut(&node)
                        .and_then(|it| it.mark(&self.spec, request, hold)),
                );
            }
        }
        if !self.is_clearing() {
            self.status.phase = self.phase(goal);
            if self.pool.is_listed() {
                status::count(&mut self.status, &self.pool, &self.spec);
            }
        }
        actions.extend(self.call_for_pool(situation));
        self.describe(situation, goal, &turns);
        self.wanted = turns.wanted;
        actions
    }

    pub fn hear(&mut self, lane: &Lane, answer: Answer, now: Timestamp) {
        self.clock.advance(now);
        let (spec, clock) = (&self.spec, &self.clock);
        match (lane, answer) {
            (_, Answer::Listed(result)) => {
                self.caller.finish(clock);
                if self.status.phase.is_final() {
                    return;
                }
                let is_clearing = self.is_clearing();
                let taken = result.map(|it| {
                    self.pool
                        .listed(it.nodes, spec, is_clearing, clock, &mut self.news)
                });
                let pause = match &taken {
                    Err(_) => PAUSE_AFTER_FAILURE,
                    Ok(false) => PAUSE_AFTER_WRITE,
                    Ok(true) if self.status.out == 0 && !self.status.blockers.is_empty() => {
                        PAUSE_WHILE_IDLE
                    }
                    Ok(true) => PAUSE_BETWEEN_LISTINGS,
                };
                self.caller
                    .pause(pause + PAUSE_FOR_EACH_NODE * self.status.total, clock);
                if is_clearing && taken == Ok(true) {
                    self.listed_after_restoration();
                }
                self.failure = taken.err();
            }
            (_, Answer::Restored(result)) => {
                self.caller.finish(clock);
                self.failure = result.as_ref().err().cloned();
                self.unrestored = result.ok().map(|it| it.blockers);
                self.caller.pause(PAUSE_AFTER_FAILURE, clock);
            }
            (Lane::Mark(node), Answer::Marked(result)) => {
                self.pool.marked(node, result, spec, clock, &mut self.news);
                self.caller.end_pause_within(PAUSE_AFTER_WRITE, clock);
            }
            (Lane::Command(node), Answer::CommandEnded(result)) => {
                self.commands.ended(node, result, spec, clock)
            }
            (Lane::Drain(node), answer) => {
                if let Answer::Drain(node_drain::Answer::Progress(progress)) = &answer {
                    status::note_harm(&mut self.status, progress);
                }
                if let Some(member) = self.pool.member_mut(node) {
                    member.hear_work(answer, clock, &mut self.news);
                }
            }
            _ => {}
        }
    }

    pub fn status(&self) -> &MaintenanceStatus {
        &self.status
    }

    pub fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.news)
    }

    /// Step again after this long, unless an answer comes first.
    pub fn wake_in(&self) -> Duration {
        let of_members = self.pool.members().flat_map(|it| it.timers());
        self.clock.until_next(of_members.chain([self.caller.due()]))
    }

    /// The Nodes that are to be taken out once their Cluster's queue grants them a slot.
    pub fn wanted_slots(&self) -> &[String] {
        &self.wanted
    }

    /// The Nodes that count against their Cluster's limit.
    pub fn taken_slots(&self) -> Vec<String> {
        self.pool.taken_slots(&self.spec.name)
    }

    pub fn hold_on(&self, node: &str) -> Option<&Hold> {
        self.pool.member(node)?.hold(&self.spec.name)
    }

    /// What keeps the maintenance from beginning at all, such as a Node that does not exist.
    pub fn refusal(&self) -> Option<Failure> {
        let missing = self
            .pool
            .missing(&self.spec)
            .map(|it| Failure::new(ErrorReason::NodeNotFound, it));
        missing.or_else(|| self.failure.clone().filter(|_| !self.pool.is_listed()))
    }

    /// The Nodes have been listed, and are what was asked for.
    pub fn may_begin(&self) -> bool {
        self.pool.is_listed() && self.pool.missing(&self.spec).is_none()
    }

    /// A Node that stays in the cluster has had no maintenance.
    pub fn has_skipped_a_node(&self) -> bool {
        self.status
            .skipped_nodes
            .iter()
            .any(|name| self.pool.member(name).is_some_and(|it| !it.node().leaving))
    }

    /// Another run of this name is at work, or somebody has cleared one. This run then stops.
    pub fn is_taken_over(&self) -> bool {
        self.pool.is_taken_over()
    }

    pub fn has_command_failed(&self) -> bool {
        self.commands.has_failed()
    }

    pub fn is_running_a_command(&self) -> bool {
        self.commands.is_running()
    }

    /// Under [`Goal::Stop`]: nothing is under way that the owner's exit would cut short.
    pub fn is_at_rest(&self) -> bool {
        !self.commands.is_running() && self.has_ended_its_surges()
    }

    /// Under [`Goal::Stop`]: no write or surge is under way. A command may still be running.
    pub fn has_ended_its_surges(&self) -> bool {
        self.pool.members().all(|it| it.is_at_rest())
    }

    /// Every Node that is not done is drained, and stays out until somebody restores it.
    pub fn awaits_only_releases(&self) -> bool {
        self.spec.is_until_released()
            && status::is_drained(&self.status)
            && self
                .status
                .nodes
                .iter()
                .all(|it| it.stage == HoldStage::Drained.label())
    }

    fn is_clearing(&self) -> bool {
        matches!(self.status.phase, Phase::Finishing | Phase::Restoring)
    }

    /// The last restoration was answered, and left nothing.
    fn is_restored(&self) -> bool {
        self.unrestored.as_ref().is_some_and(Vec::is_empty)
    }

    fn phase(&self, goal: Goal) -> Phase {
        match goal {
            _ if self.pool.is_complete(&self.spec) && !self.pool.is_taken_over() => {
                Phase::Finishing
            }
            Goal::Pause => Phase::Paused,
            _ if self.pool.has_begun() => Phase::Running,
            _ => Phase::Pending,
        }
    }

    /// The writes that need no turn. Those for Nodes that are out come first.
    fn own_marks(&self, context: &Context) -> Vec<turns::Mark> {
        let members = self
            .pool
            .members()
            .filter(|it| it.may_be_marked(context.clock));
        let next = |it: &member::Member| {
            Some((
                it.name().to_owned(),
                stages::next(it, &self.pool, &self.commands, context)?,
            ))
        };
        let mut marks: Vec<_> = members.filter_map(next).collect();
        marks.sort_by_key(|(_, hold)| hold.stage() == HoldStage::Waiting);
        if marks.is_empty() && !self.commands.is_running() {
            marks.extend(stages::completion(&self.pool, context));
        }
        marks
            .into_iter()
            .map(|(node, hold)| (node, self.spec.name.clone(), hold))
            .collect()
    }

    /// A write that was under way could land after the restoration, so a listing has the last word.
    fn listed_after_restoration(&mut self) {
        if !self.is_restored() {
            return;
        }
        if self
            .pool
            .members()
            .any(|it| it.hold(&self.spec.name).is_some())
        {
            self.unrestored = None;
            return;
        }
        status::finish(&mut self.status, self.clock.now());
    }

    fn call_for_pool(&mut self, situation: &Situation) -> Option<Action> {
        // With the holds gone, only the saved phase keeps a later run from beginning again.
        let is_saved = situation
            .saved
            .is_none_or(|it| it.phase == self.status.phase)
            || self.status.phase == Phase::Restoring;
        let is_writing = self.pool.members().any(|it| it.is_being_marked());
        let purpose = match self.is_clearing() && is_saved && !self.is_restored() && !is_writing {
            true => Purpose::Restore,
            false => Purpose::List,
        };
        if !self.caller.is_due(&purpose, &self.clock) {
            return None;
        }
        self.caller.start(purpose.clone(), &self.clock);
        let cluster = self.spec.cluster.clone();
        let call = match purpose {
            Purpose::Restore => Call::Restore(RestoreNodesRequest {
                cluster,
                selection: None,
                request: self.spec.name.clone(),
            }),
            Purpose::List => Call::List(ListNodesRequest {
                cluster,
                selection: Some(self.spec.selection.clone()),
                also: self.pool.active_names(&self.spec.name),
            }),
        };
        Some(Action::Call(Lane::Pool, call))
    }

    fn describe(&mut self, situation: &Situation, goal: Goal, turns: &Turns) {
        let context = Context {
            spec: &self.spec,
            goal,
            clock: &self.clock,
        };
        let mut found = Vec::from_iter(
            self.failure
                .iter()
                .map(|it| blockers::of_failure(it, self.spec.subject.clone(), &self.spec)),
        );
        found.extend(self.unrestored.iter().flatten().cloned());
        if !self.is_clearing() {
            if goal != Goal::Run || self.status.waiting > 0 || !self.pool.has_begun() {
                found.extend(situation.obstacles.iter().cloned());
            }
            found.extend(blockers::of_pool(
                &self.pool,
                &self.commands,
                turns,
                &context,
            ));
        }
        status::set_blockers(&mut self.status, found, self.clock.now());
    }
}
