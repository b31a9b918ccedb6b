//! The questions that can be asked of a model.
//!
//! `foresee` and `foresee_each` leave the world as they found it. `remove` keeps its changes, so that later questions
//! start from a cluster without those Nodes. The random play-throughs have fixed seeds, so a question always gets the
//! same answer.

use std::collections::{HashMap, HashSet};
use std::mem::{self, Discriminant};

use offramp::Failure;

use crate::run::{self, Departure, Placement};
use crate::world::World;
use crate::{BudgetId, Model, NodeId, PodId, Trouble, TroubleKind};

/// The scheduler's choices matter most in a small cluster, where play-throughs are also cheap. There this limit is
/// reached before the limit on work.
const MAX_RANDOM_PLAYS: u64 = 62;
/// What one request may spend on random play-throughs: about half a second.
const WORK_FOR_RANDOM_PLAYS: u64 = 50_000_000;

pub struct Forecaster<'a> {
    world: World<'a>,
}

/// Nodes that have been removed on trial. They stay removed unless this is given to `take_back`.
pub struct Trial {
    pub troubles: Vec<Trouble>,
    moment: usize,
}

impl<'a> Forecaster<'a> {
    pub fn new(model: &'a Model<'a>) -> Self {
        Self {
            world: World::new(model),
        }
    }

    /// Makes every question fail as soon as `is_stopped` says so.
    pub fn until(mut self, is_stopped: &'a dyn Fn() -> bool) -> Self {
        self.world.is_stopped = is_stopped;
        self
    }

    /// Everything that would or might go wrong if the Nodes left, in this order.
    pub fn foresee(
        &mut self,
        nodes: &[NodeId],
        departure: Departure,
    ) -> Result<Vec<Trouble>, Failure> {
        self.foresee_within(nodes, departure, WORK_FOR_RANDOM_PLAYS)
    }

    /// The same for each Node, as if it were the only one to leave.
    pub fn foresee_each(&mut self, nodes: &[NodeId]) -> Result<Vec<Trouble>, Failure> {
        self.foresee_in_groups(nodes, 1)
    }

    /// The same for each group of `size` Nodes, as if it were the only one to leave.
    pub fn foresee_in_groups(
        &mut self,
        nodes: &[NodeId],
        size: usize,
    ) -> Result<Vec<Trouble>, Failure> {
        let mut troubles = Vec::new();
        let groups = nodes.chunks(size.max(1));
        let share = WORK_FOR_RANDOM_PLAYS / groups.len().max(1) as u64;
        for group in groups {
            troubles.extend(self.foresee_within(group, Departure::Together, share)?);
        }
        Ok(troubles)
    }

    /// Removes the Nodes together, with the pods packed as tightly as they go. Later questions start from there.
    pub fn remove(&mut self, nodes: &[NodeId]) -> Result<Trial, Failure> {
        let moment = self.world.moment();
        let outcome = run::play(
            &mut self.world,
            nodes,
            Departure::Together,
            Placement::BestCase,
        )?;
        Ok(Trial {
            troubles: outcome.troubles,
            moment,
        })
    }

    /// Puts the trial's Nodes and pods back, and returns its troubles. Every later trial is undone too.
    pub fn take_back(&mut self, trial: Trial) -> Vec<Trouble> {
        self.world.go_back_to(trial.moment);
        trial.troubles
    }

    /// Plays the drains with the worst placement first. If every replacement had plenty of Nodes to choose from, that is
    /// the answer. Otherwise it tries other placements, and starts no more random ones once `work` is spent.
    ///
    /// A lack of room or a budget's refusal is reported if any play-through has it, and is certain only if all have it.
    /// Other troubles come from the first play-through alone.
    fn foresee_within(
        &mut self,
        nodes: &[NodeId],
        departure: Departure,
        work: u64,
    ) -> Result<Vec<Trouble>, Failure> {
        let work_limit = self.world.work() + work;
        let first = self.play(nodes, departure, Placement::WorstCase)?;
        if !first.is_open_to_chance {
            return Ok(first.troubles);
        }
        let (varying, mut troubles): (Vec<_>, Vec<_>) =
            first.troubles.into_iter().partition(may_vary);
        let model = self.world.model;
        let mut tally = Tally::default();
        let is_in_doubt = varying.iter().any(|it| it.kind.is_about_room());
        tally.add(model, varying);
        if is_in_doubt {
            tally.add(
                model,
                self.play(nodes, departure, Placement::BestCase)?.troubles,
            );
        }
        for seed in 0..MAX_RANDOM_PLAYS {
            if self.world.work() > work_limit {
                break;
            }
            let outcome = self.play(nodes, departure, Placement::Random(seed))?;
            tally.add(model, outcome.troubles);
        }
        troubles.extend(tally.into_troubles(model));
        Ok(troubles)
    }

    /// One play-through, which is undone afterwards.
    fn play(
        &mut self,
        nodes: &[NodeId],
        departure: Departure,
        placement: Placement,
    ) -> Result<run::Outcome, Failure> {
        let moment = self.world.moment();
        let outcome = run::play(&mut self.world, nodes, departure, placement);
        self.world.go_back_to(moment);
        outcome
    }
}

/// Identifies a trouble across play-throughs. Which replica is hit differs from one to the next, so the key is the
/// workload or budget, the kind of trouble, and whether it is about room.
type TroubleKey = (Subject, Discriminant<TroubleKind>, bool);

#[derive(PartialEq, Eq, Hash)]
enum Subject {
    Budget(BudgetId),
    /// An index into the snapshot's owners.
    Owner(usize),
    BarePod(PodId),
}

/// Collects the troubles that may vary from several play-throughs.
#[derive(Default)]
struct Tally {
    /// For each key, the troubles of the first play-through that had it.
    troubles: Vec<Trouble>,
    plays: usize,
    /// How many play-throughs had a trouble with this key.
    plays_with: HashMap<TroubleKey, usize>,
}

impl Tally {
    fn add(&mut self, model: &Model, mut troubles: Vec<Trouble>) {
        troubles.retain(may_vary);
        let keys: HashSet<TroubleKey> = troubles
            .iter()
            .map(|trouble| key_of(model, trouble))
            .collect();
        troubles.retain(|trouble| !self.plays_with.contains_key(&key_of(model, trouble)));
        self.troubles.extend(troubles);
        self.plays += 1;
        for key in keys {
            *self.plays_with.entry(key).or_default() += 1;
        }
    }

    fn into_troubles(mut self, model: &Model) -> Vec<Trouble> {
        for trouble in &mut self.troubles {
            trouble.is_certain &= self.plays_with.get(&key_of(model, trouble)) == Some(&self.plays);
        }
        self.troubles
    }
}

fn may_vary(trouble: &Trouble) -> bool {
    trouble.kind.is_about_room() || trouble.kind.refusal().is_some()
}

fn key_of(model: &Model, trouble: &Trouble) -> TroubleKey {
    let subject = match (trouble.kind, model.pods[trouble.pod].trimmed.owner) {
        (TroubleKind::Refused(it), _) => Subject::Budget(it.budget),
        (_, Some(owner)) => Subject::Owner(owner),
        (_, None) => Subject::BarePod(trouble.pod),
    };
    (
        subject,
        mem::discriminant(&trouble.kind),
        trouble.kind.is_about_room(),
    )
}
