//! The rules that a hold and the pace stand through any trouble.
//!
//! The orchestrator cannot honour a restriction before its cache shows it, so these rules read the cache. What the Node
//! did is the model's truth.

use kube::ResourceExt;
use offramp_kinds::marks::{self, Annotations, pace};
use offramp_kinds::records::RemovalStatus;

use crate::faults::OTHER_HOOK;
use crate::simulation::Simulation;
use crate::world::seconds;

/// Whether the removal has decided that the Machine goes, by offramp's drain or by Cluster API's.
pub fn has_set_out(status: &RemovalStatus) -> bool {
    status.drain.is_some() || status.handover.is_some() || status.ending || status.is_finished()
}

impl Simulation {
    /// The Machine has the hook, and nobody has asked offramp to let go of it.
    fn is_in_offramps_hands(&self) -> bool {
        let cache = &self.orchestrator.cache;
        cache.machine.as_ref().is_some_and(|it| marks::has_hook(it))
            && cache
                .cluster
                .as_ref()
                .is_some_and(|it| !marks::is_released(it))
            && !self.judge.was_moved
    }

    fn cache_shows(&self, annotation: &str) -> bool {
        let cache = &self.orchestrator.cache;
        let of_machine = cache.machine.iter().map(|it| it.annotations());
        let of_cluster = cache.cluster.iter().map(|it| it.annotations());
        of_machine
            .chain(of_cluster)
            .any(|it| it.contains_key(annotation))
    }

    pub fn check_decision_to_patch(&mut self, changes: &Annotations) {
        let lets_go = changes.contains(&(marks::HOOK, None)) && self.is_in_offramps_hands();
        self.judge.require(
            !(lets_go && self.cache_shows(pace::HOLD)),
            "a held Machine is let go",
        );
    }

    /// Called for the step in which `has_set_out` becomes true. The model has a window only while it is closed.
    pub fn check_setting_out(&mut self) {
        // The Machine dates its Node's failure by another clock, which only a preview can correct.
        let has_drain = self
            .orchestrator
            .removal()
            .unwrap()
            .status()
            .drain
            .is_some();
        let may_seem_failed = self.judge.has_clock_jumped && !has_drain;
        let has_failed = self
            .judge
            .longest_not_ready
            .is_some_and(|it| it >= seconds(120) || may_seem_failed);
        let world = &self.world;
        let has_something_to_lose = world.has_node
            && world.has_infrastructure
            && world.machine.is_some()
            && !world.pods.is_empty();
        if has_failed || !has_something_to_lose || !self.is_in_offramps_hands() {
            return;
        }
        self.judge.require(
            !self.cache_shows(pace::DRAIN_WINDOW),
            "a Machine goes outside the window",
        );
        let is_left_to_hook =
            self.cache_shows(OTHER_HOOK) && self.cache_shows(pace::MAX_CONCURRENT_DRAINS);
        self.judge.require(
            !is_left_to_hook,
            "another hook is left to decide when a paced Machine drains",
        );
    }
}
