//! One Node's drain against the model. Its writes arrive whenever the test says, so it also acts on old views.

use std::time::Duration;

use offramp::Blocker;
use offramp::drain::v1::{DrainStage, RemovalMethod, SurgeMode};
use offramp_kinds::time;

use super::model::Cluster;
use crate::decide::{
    Decision, Memory, PatchOutcome, PodPatch, PodRemoval, Reply, ReplyKind, WithdrawalOutcome,
    decide,
};
use crate::explain::Explainer;
use crate::read::{Observation, Peers};
use crate::request::{Policy, SurgePolicy};

pub(super) const TIMEOUT: Duration = Duration::from_secs(90);

pub(super) struct Driver {
    node: &'static str,
    pub policy: Policy,
    pub memory: Memory,
    pub removals: Vec<PodRemoval>,
    pub patches: Vec<PodPatch>,
    /// Withdrawals whose slot is taken, and whose patch is still to come.
    pub half_done: Vec<PodRemoval>,
    pub last: Decision,
    /// What the API server says to every patch, if it is not yes.
    pub patch_refusal: Option<&'static str>,
}

impl Driver {
    pub(super) fn new(node: &'static str, mode: SurgeMode, cluster: &Cluster) -> Self {
        Self {
            node,
            policy: Policy {
                surge: SurgePolicy::new(Some(mode), Some(TIMEOUT)),
                ..Policy::default()
            },
            memory: Memory::starting(cluster.now),
            removals: Vec::new(),
            patches: Vec::new(),
            half_done: Vec::new(),
            last: Decision::default(),
            patch_refusal: None,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.last.stage == DrainStage::Drained
    }

    /// Another call takes over from the checkpoint.
    pub(super) fn restart(&mut self, cluster: &Cluster) {
        self.half_done.clear();
        self.memory = Memory::resume(Some(self.memory.checkpoint()), cluster.now).unwrap();
    }

    /// From now on it is a call of EndSurges.
    pub(super) fn give_up(&mut self) {
        self.policy.leave_remaining_pods = true;
        self.policy.only_ends_surges = true;
    }

    pub(super) fn decide(&mut self, cluster: &Cluster) {
        self.decide_on(&cluster.observation(self.node), cluster);
    }

    pub(super) fn decide_on(&mut self, observed: &Observation, cluster: &Cluster) {
        self.memory.evicting_time = time::elapsed(self.memory.start, cluster.now);
        self.memory
            .withdrawals
            .saw_pods(&observed.pods, cluster.now);
        self.last = decide(observed, &self.policy, &self.memory, cluster.now);
        self.memory
            .surges
            .saw_pods(&observed.pods, &self.last.remarks);
        for removal in &self.last.removals {
            self.memory.sent(removal, cluster.now);
            self.removals.push(removal.clone());
        }
        for patch in &self.last.patches {
            self.memory.surges.sent(patch, cluster.now);
            self.patches.push(patch.clone());
        }
    }

    /// Applies the pending writes to the model, and records their replies. Returns the evictions and deletions that
    /// took a serving pod away. A withdrawal takes two deliveries.
    pub(super) fn deliver(
        &mut self,
        cluster: &mut Cluster,
        are_replies_lost: bool,
    ) -> Vec<PodRemoval> {
        for patch in std::mem::take(&mut self.patches) {
            let outcome = match self.patch_refusal {
                Some(words) => PatchOutcome::Refused(words.to_owned()),
                None if cluster.patch(&patch) => PatchOutcome::Applied,
                None => PatchOutcome::Stale,
            };
            let lost = are_replies_lost.then(|| PatchOutcome::Failed("no answer".into()));
            self.memory
                .surges
                .answered(&patch.pod, lost.unwrap_or(outcome), cluster.now);
        }
        let mut costly = Vec::new();
        for removal in std::mem::take(&mut self.half_done) {
            let outcome =
                match cluster.withdraw(&removal.pod, &removal.withdrawal.as_ref().unwrap().mark) {
                    _ if are_replies_lost => PatchOutcome::Failed("no answer".into()),
                    true => PatchOutcome::Applied,
                    false => PatchOutcome::Stale,
                };
            self.memory.withdrawal_answered(
                &removal,
                WithdrawalOutcome::Patched(outcome),
                cluster.now,
            );
        }
        for removal in std::mem::take(&mut self.removals) {
            let denial = cluster
                .denies_evictions
                .then(|| Reply::new(ReplyKind::Denied, "frozen"));
            if let Some(withdrawal) = &removal.withdrawal {
                let outcome = match denial {
                    Some(denial) => WithdrawalOutcome::EvictionRefused(denial),
                    None if withdrawal.budget.is_some() && !cluster.take_slot(&removal.pod) => {
                        WithdrawalOutcome::NoSlot
                    }
                    None => {
                        self.half_done.push(removal);
                        continue;
                    }
                };
                self.memory
                    .withdrawal_answered(&removal, outcome, cluster.now);
                continue;
            }
            if denial.is_some() {
                self.memory.answered(&removal, denial, cluster.now);
                continue;
            }
            let before = cluster.serving();
            let is_accepted = if removal.method == RemovalMethod::Evicted {
                cluster.evict(&removal.pod)
            } else {
                cluster.delete(&removal.pod);
                true
            };
            let kind = match (are_replies_lost, is_accepted) {
                (true, _) => ReplyKind::Unanswered,
                (false, true) => ReplyKind::Accepted,
                (false, false) => ReplyKind::HeldByBudget,
            };
            self.memory
                .answered(&removal, Some(Reply::new(kind, "")), cluster.now);
            if cluster.serving() < before {
                costly.push(removal);
            }
        }
        costly
    }

    /// Runs with no faults until it is done, for `seconds` at most. Returns how long that took.
    pub(super) fn run(&mut self, cluster: &mut Cluster, seconds: u64) -> u64 {
        for second in 0..seconds {
            // A write wakes the loop at once, and a controller acts at once too.
            for _ in 0..4 {
                self.decide(cluster);
                self.deliver(cluster, false);
                cluster.pass(0);
            }
            if self.is_done() {
                return second;
            }
            cluster.pass(1);
        }
        seconds
    }

    pub(super) fn blockers(&self, cluster: &Cluster) -> Vec<Blocker> {
        let explainer = Explainer {
            observed: &cluster.observation(self.node),
            policy: &self.policy,
            memory: &self.memory,
            peers: &Peers::default(),
            now: cluster.now,
        };
        explainer.decision(&self.last, &mut Default::default())
    }
}
