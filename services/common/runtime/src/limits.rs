//! How many calls run at once, overall and per Cluster, so that stalled clusters cannot starve the others.

use std::collections::HashMap;

use offramp::{ClusterRef, ErrorReason, Failure};
use parking_lot::Mutex;

pub(crate) struct Limits {
    overall: usize,
    per_cluster: usize,
    running: Mutex<HashMap<Option<ClusterRef>, usize>>,
}

pub(crate) struct Slot<'a> {
    limits: &'a Limits,
    cluster: Option<ClusterRef>,
}

impl Limits {
    pub(crate) fn new(overall: usize, per_cluster: usize) -> Self {
        Self {
            overall,
            per_cluster,
            running: Mutex::default(),
        }
    }

    /// Takes a slot, which is given back when it is dropped. A call that finds none is refused rather than queued,
    /// and its caller is expected to back off and retry.
    pub(crate) fn take(&self, cluster: Option<ClusterRef>) -> Result<Slot<'_>, Failure> {
        let mut running = self.running.lock();
        let full = |limit: usize, scope: &str, flag: &str| {
            let failure = Failure::new(
                ErrorReason::Overloaded,
                format!("{limit} calls are running {scope}"),
            );
            Err(failure.with_remedy(format!("Call again later, add replicas, or raise {flag}.")))
        };
        if running.values().sum::<usize>() >= self.overall {
            return full(self.overall, "on this replica", "--max-calls");
        }
        if running.get(&cluster).copied().unwrap_or(0) >= self.per_cluster {
            return full(
                self.per_cluster,
                "for this cluster",
                "--max-calls-per-cluster",
            );
        }
        *running.entry(cluster.clone()).or_default() += 1;
        Ok(Slot {
            limits: self,
            cluster,
        })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut running = self.limits.running.lock();
        match running.get_mut(&self.cluster) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(running.remove(&self.cluster)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_cluster_leaves_room_for_others_and_slots_come_back() {
        let limits = Limits::new(3, 2);
        let take = |name| limits.take(Some(ClusterRef::new("fleet", name)));
        let first = take("busy").unwrap();
        let _second = take("busy").unwrap();
        assert_eq!(take("busy").err().unwrap().reason, ErrorReason::Overloaded);
        let _third = take("calm").unwrap();
        assert!(take("other").is_err());
        drop(first);
        assert!(take("other").is_ok());
    }
}
