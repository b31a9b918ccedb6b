//! One orchestrator's term: its queue and its tasks, all of which are lost when it is killed.

use std::collections::BTreeMap;

use offramp::drain::v1::HoldStage;
use offramp_decide::node_drain::Answer;
use offramp_decide::queue::{Queue, Slots};
use offramp_decide::removal::{Action, Call, Event, OpenedRecord, Removal, Settings, step, ticket};
use offramp_decide::rollout::Verdict;
use offramp_kinds::capi::{DELETE_MACHINE, Machine};
use offramp_kinds::marks::{self, Mode, pace::Pace};
use offramp_kinds::records::MachineRemovalSpec;

use super::model::{NEVER, Pool};
use crate::world::{epoch, seconds, set_annotation};

/// How many reads and writes of a record may get no answer before a save succeeds. A task doubles its pause after each,
/// so more could outlast `TIME_TO_ACT`. The simulation of one Machine covers a record that keeps failing.
const MOST_LOSSES_BETWEEN_SAVES: u32 = 3;

pub struct Leader {
    queue: Queue,
    /// By the member's index.
    tasks: BTreeMap<usize, Task>,
}

struct Task {
    /// None only during a step.
    removal: Option<Removal>,
    call: Option<Call>,
    /// The answers to writes, which arrive a little later.
    answers: Vec<Event>,
    has_read_record: bool,
    losses_since_save: u32,
}

impl Leader {
    pub fn taking_over(pool: &Pool) -> Self {
        let mut leader = Self {
            queue: Queue::default(),
            tasks: BTreeMap::new(),
        };
        leader.start_tasks(pool);
        leader
    }

    /// By the member's index.
    pub fn removals(&self) -> impl Iterator<Item = (usize, &Removal)> {
        self.tasks
            .iter()
            .filter_map(|(index, task)| Some((*index, task.removal.as_ref()?)))
    }

    /// The tasks run in any order, and any of them may be too slow to run at all in this second.
    pub fn work(&mut self, pool: &mut Pool) {
        self.start_tasks(pool);
        let mut order: Vec<usize> = self.tasks.keys().copied().collect();
        pool.random.shuffle(&mut order);
        for index in order {
            if pool.random.u32(..5) > 0 {
                self.run_task(pool, index);
            }
        }
    }

    fn start_tasks(&mut self, pool: &Pool) {
        let plan = pool.plan();
        for (index, member) in pool.members.iter().enumerate() {
            let is_deleted = member.deleted <= pool.second;
            let is_offered = |it: &Machine| {
                is_deleted || member.is_marked() || plan.verdict(it) == Verdict::Drain
            };
            let has_open_record = member.status.is_some() && !member.is_finished();
            if !has_open_record && !member.machine.as_ref().is_some_and(is_offered) {
                continue;
            }
            let spec = MachineRemovalSpec {
                machine: member.name.clone(),
                machine_uid: member.name.clone(),
                machine_deployment: if member.is_in_deployment {
                    "pool".into()
                } else {
                    String::new()
                },
                mode: Mode::Manage,
                ..Default::default()
            };
            self.queue.join(
                &member.name,
                ticket(&spec, is_deleted.then(|| epoch() + seconds(member.deleted))),
            );
            if self.tasks.contains_key(&index) {
                continue;
            }
            let settings = Settings {
                fallback_after: Some(seconds(120)),
                unreachable_cluster_timeout: None,
            };
            let task = Task {
                removal: Some(Removal::new(spec, settings, member.machine.as_ref(), 0.0)),
                call: None,
                answers: Vec::new(),
                has_read_record: false,
                losses_since_save: 0,
            };
            self.tasks.insert(index, task);
        }
    }

    fn run_task(&mut self, pool: &mut Pool, index: usize) {
        let answers = std::mem::take(&mut self.tasks.get_mut(&index).unwrap().answers);
        let slots = Slots {
            cluster: Pace::of(&pool.cluster).slots(pool.now(), || pool.members.len()),
            pool: if pool.members[index].is_in_deployment {
                pool.deployment_limit
            } else {
                usize::MAX
            },
        };
        let turn = self.queue.request(&pool.members[index].name, slots);
        self.feed(pool, index, Event::Observed(pool.view(index, turn)));
        for answer in answers {
            self.feed(pool, index, answer);
        }
        let Some(task) = self.tasks.get_mut(&index) else {
            return;
        };
        let Some(call) = &task.call else { return };
        let event = pool.serve(index, call);
        if !matches!(event, Event::DrainAnswered(Answer::Progress(_))) {
            task.call = None;
        }
        self.feed(pool, index, event);
    }

    fn feed(&mut self, pool: &mut Pool, index: usize, event: Event) {
        let Some(task) = self.tasks.get_mut(&index) else {
            return;
        };
        let before = task.removal.take().unwrap();
        let had_begun = before.status().drain.is_some() || matches!(event, Event::RecordOpened(_));
        let (removal, actions) = step(before, event, pool.now());
        if removal.status().drain.is_some() && !had_begun {
            pool.check_window();
        }
        let lets_go = actions.iter().any(
            |it| matches!(it, Action::PatchMachine(changes, _) if changes[0].0 == marks::HOOK),
        );
        if lets_go && removal.status().drain.is_none() {
            pool.check_window();
            assert!(
                pool.second >= pool.members[index].other_hook_until,
                "another hook is left to decide when the drain begins"
            );
        }
        let spec = removal.spec().clone();
        self.queue
            .update(&spec.machine_uid, removal.standing(), removal.node());
        task.removal = Some(removal);
        for action in actions {
            if action == Action::Stop {
                self.queue.leave(&spec.machine_uid);
                self.tasks.remove(&index);
                return;
            }
            task.perform(action, &spec, pool, index);
        }
    }
}

impl Task {
    /// A write takes effect at once, so a leader can be killed between a write and its answer.
    fn perform(
        &mut self,
        action: Action,
        spec: &MachineRemovalSpec,
        pool: &mut Pool,
        index: usize,
    ) {
        let is_lost = matches!(action, Action::OpenRecord | Action::SaveRecord(_))
            && self.losses_since_save < MOST_LOSSES_BETWEEN_SAVES
            && pool.random.u32(..15) == 0;
        self.losses_since_save += u32::from(is_lost);
        if let Action::Call(Call::MarkNode(request)) = &action
            && request.hold.as_ref().unwrap().stage() == HoldStage::Draining
        {
            pool.check_drain_ahead(index);
        }
        let member = &mut pool.members[index];
        let answer = match action {
            Action::OpenRecord if is_lost => Event::RecordOpened(Err("no answer".into())),
            Action::OpenRecord => {
                let is_first_read = !self.has_read_record;
                self.has_read_record = true;
                Event::RecordOpened(Ok(Box::new(OpenedRecord {
                    spec: spec.clone(),
                    newer_status: member.status.clone().filter(|_| is_first_read),
                })))
            }
            Action::SaveRecord(_) if is_lost => Event::RecordSaved(Err("no answer".into())),
            Action::SaveRecord(status) => {
                self.losses_since_save = 0;
                member.status = Some(*status);
                Event::RecordSaved(Ok(()))
            }
            Action::PatchMachine(changes, _) => {
                for (key, value) in changes {
                    assert_eq!(key == DELETE_MACHINE, member.deleted == NEVER, "{key}");
                    set_annotation(member.machine.as_mut().unwrap(), key, value.as_deref());
                }
                Event::MachinePatched(Ok(()))
            }
            Action::WriteCondition(_) => Event::ConditionWritten(Ok(())),
            Action::Call(call) => {
                self.call = Some(call);
                return;
            }
            Action::CancelCall => {
                self.call = None;
                return;
            }
            Action::Report | Action::WakeIn(_) | Action::Stop => return,
        };
        self.answers.push(answer);
    }
}
