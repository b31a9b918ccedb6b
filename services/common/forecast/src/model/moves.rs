//! What decides how long a Node's drain takes.

use std::collections::HashMap;

use offramp::drain::v1::SurgeMode;

use super::Model;
use crate::{BudgetId, NodeId, PodId};

/// One pod's move. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    /// What lets only so many pods move at once, and how many.
    pub gate: Option<(Gate, usize)>,
    /// How long its workload's present pods took to become Ready. None if none of them shows that.
    pub start: Option<u32>,
    pub grace: u32,
    /// Its replacement is made only once it is gone.
    pub stops_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    Budget(BudgetId),
    /// The `maxSurge` of one Deployment. The replacement comes first.
    Surge(usize),
}

impl Model<'_> {
    /// For each of `nodes`.
    pub fn moves(&self, nodes: &[NodeId]) -> Vec<Vec<Move>> {
        let mut starts = HashMap::<_, Vec<u16>>::new();
        for pod in &self.pods {
            starts
                .entry(pod.trimmed.owner)
                .or_default()
                .extend(pod.trimmed.start_seconds);
        }
        starts.values_mut().for_each(|it| it.sort_unstable());
        let of_pod = |id: PodId| {
            let pod = self.pods[id].trimmed;
            let median = starts.get(&pod.owner).and_then(|it| it.get(it.len() / 2));
            Move {
                gate: self.gate(id),
                start: median.map(|it| u32::from(*it)),
                grace: self.snapshot.shutdowns[pod.shutdown]
                    .grace
                    .as_secs()
                    .try_into()
                    .unwrap_or(u32::MAX),
                stops_first: self
                    .owner(id)
                    .is_some_and(|it| it.workload.kind == "StatefulSet"),
            }
        };
        nodes
            .iter()
            .map(|node| self.movers(*node).map(of_pod).collect())
            .collect()
    }

    fn gate(&self, pod: PodId) -> Option<(Gate, usize)> {
        let budget = self.budgets_of(pod).next();
        let wants_surge = match self.pods[pod].surge {
            Some(SurgeMode::Always) => true,
            Some(SurgeMode::WhenBlocked) => budget.is_some(),
            _ => false,
        };
        if wants_surge
            && let Some((owner, limit)) =
                self.pods[pod].trimmed.owner.zip(self.check_surge(pod).ok())
        {
            return Some((Gate::Surge(owner), limit));
        }
        let counts = self.budget(budget?);
        Some((
            Gate::Budget(budget?),
            (counts.expected - counts.desired).max(1) as usize,
        ))
    }
}
