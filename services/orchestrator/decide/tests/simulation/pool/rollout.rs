//! A rollout of the whole pool with `maxSurge: 100%`: its new Machines, and Cluster API's deletions of the old ones.

use std::ops::Range;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use offramp::drain::v1::HoldStage;
use offramp_decide::rollout::Plan;
use offramp_kinds::Decoded;
use offramp_kinds::capi::{Machine, MachineSet};
use offramp_kinds::marks::ahead;
use serde_json::{from_value, json};

use super::model::{NEVER, Pool, period};
use crate::world::{set_annotation, set_condition};

pub struct Rollout {
    /// When each new Machine is available.
    boots: Vec<u64>,
    max_unavailable: usize,
    paused: Range<u64>,
    /// The first new Machine is unavailable.
    failure: Range<u64>,
    /// When the template is taken back.
    taken_back: u64,
}

impl Rollout {
    pub fn generate(replicas: usize, random: &mut fastrand::Rng) -> Self {
        Self {
            boots: (0..replicas).map(|_| random.u64(20..60)).collect(),
            max_unavailable: random.usize(0..=1),
            paused: period(random, 3, 120, 200),
            failure: period(random, 4, 120, 100),
            taken_back: random.choice([NEVER, NEVER, NEVER, 50, 70, 200]).unwrap(),
        }
    }

    fn new_available(&self, now: u64) -> impl Iterator<Item = bool> {
        let boots = self.boots.iter().enumerate();
        boots.map(move |(index, boot)| now >= *boot && !(index == 0 && self.failure.contains(&now)))
    }

    /// How many of `old` Machines the pool could do without. Negative if it has too few.
    fn spare(&self, old: usize, now: u64) -> isize {
        let available = old + self.new_available(now).filter(|it| *it).count();
        available as isize - (self.boots.len() - self.max_unavailable) as isize
    }

    pub fn is_stopped(&self, now: u64) -> bool {
        self.paused.contains(&now) || self.is_taken_back(now)
    }

    pub fn is_taken_back(&self, now: u64) -> bool {
        now >= self.taken_back
    }
}

fn join_set(machine: &mut Machine, set: &str, is_available: bool, is_up_to_date: bool) {
    let owner = json!([{"apiVersion": "", "kind": "MachineSet", "name": set, "uid": set}]);
    machine.metadata.owner_references = from_value(owner).unwrap();
    for (type_, is_true) in [("Available", is_available), ("UpToDate", is_up_to_date)] {
        set_condition(
            &mut machine.status.conditions,
            type_,
            if is_true { "True" } else { "False" },
            "",
        );
    }
}

impl Pool {
    /// A pending deletion counts against the next ones too, and marked Machines go first.
    pub(super) fn roll_out(&mut self) {
        let (Some(rollout), now) = (&self.rollout, self.second) else {
            return;
        };
        let pool = Arc::make_mut(&mut self.deployment);
        pool.object.spec.replicas = rollout.boots.len() as i32;
        pool.object.spec.paused = rollout.paused.contains(&now);
        pool.object
            .spec
            .rollout
            .strategy
            .rolling_update
            .max_unavailable = Some(IntOrString::Int(rollout.max_unavailable as i32));
        set_annotation(&mut pool.object, ahead::DRAIN_AHEAD, Some("true"));
        set_annotation(
            &mut pool.object,
            "machinedeployment.clusters.x-k8s.io/revision",
            Some("2"),
        );

        let existing = self.members.iter_mut().filter(|it| it.machine.is_some());
        let (mut live, pending): (Vec<_>, Vec<_>) = existing.partition(|it| it.deleted == NEVER);
        for member in &mut live {
            join_set(
                member.machine.as_mut().unwrap(),
                "old",
                true,
                rollout.is_taken_back(now),
            );
        }
        let allowance = rollout.spare(live.len(), now) - pending.len() as isize;
        live.sort_by_key(|it| (!it.is_marked(), it.name.clone()));
        for member in live
            .into_iter()
            .take(allowance.max(0) as usize)
            .filter(|_| !rollout.is_stopped(now))
        {
            member.delete(now);
        }
    }

    pub fn plan(&self) -> Plan {
        let Some(rollout) = &self.rollout else {
            return Plan::none("no rollout");
        };
        let new = rollout
            .new_available(self.second)
            .enumerate()
            .map(|(index, is_available)| {
                let mut machine = Machine::default();
                machine.metadata.name = Some(format!("new-{index}"));
                join_set(&mut machine, "new", is_available, true);
                machine
            });
        let old = self.members.iter().filter_map(|it| it.machine.clone());
        let machines = Vec::from_iter(old.chain(new).map(|it| Arc::new(it.into())));
        let sets = ["old", "new"].map(|name| {
            let mut set = MachineSet::default();
            (set.metadata.name, set.spec.replicas) =
                (Some(name.to_owned()), rollout.boots.len() as i32);
            Arc::new(Decoded::from(set))
        });
        Plan::new(&self.cluster, &self.deployment, &sets, &machines)
    }

    fn spare_capacity(&self, rollout: &Rollout) -> isize {
        let in_service = self
            .members
            .iter()
            .filter(|it| it.deleted == NEVER && it.hold != HoldStage::Draining);
        rollout.spare(in_service.count(), self.second)
    }

    /// Called when a removal decides to take a Node out ahead.
    pub fn check_drain_ahead(&self, index: usize) {
        let (rollout, member) = (self.rollout.as_ref().unwrap(), &self.members[index]);
        assert!(
            member.is_marked(),
            "a Node goes out before its Machine is marked"
        );
        assert!(
            !rollout.is_stopped(self.second) && !member.held.contains(&self.second),
            "a stopped rollout goes on"
        );
        assert!(
            member.hold == HoldStage::Draining || self.spare_capacity(rollout) > 0,
            "a Node goes out with no cover"
        );
    }

    pub(super) fn check_rollout(&self) {
        let (Some(rollout), now) = (&self.rollout, self.second) else {
            return;
        };
        let has_lasted = |is_so: &dyn Fn(u64) -> bool| self.has_worked_throughout(is_so);
        assert!(
            !rollout.failure.is_empty() || self.spare_capacity(rollout) >= 0,
            "too few Nodes at second {now}"
        );
        for member in self.members.iter().filter(|it| it.deleted == NEVER) {
            assert!(
                member.is_marked() || member.hold == HoldStage::Unspecified,
                "a Node is out with no mark to say so"
            );
            let is_due_back =
                has_lasted(&|second| rollout.is_stopped(second) || member.held.contains(&second));
            assert!(
                !is_due_back || !member.is_marked(),
                "{} is not given back at second {now}",
                member.name
            );
        }
    }
}
