//! Starting the removals of the outdated Machines that may be drained ahead, and waking those that have begun.

use std::sync::Arc;

use offramp::ClusterRef;
use offramp_decide::rollout::Verdict;
use offramp_kinds::is_deleting;
use offramp_kinds::marks::ahead;

use super::{Shard, removal};

/// Call this whenever the Cluster, the MachineDeployment, or one of its sets or Machines has changed.
pub(crate) fn follow(shard: &Arc<Shard>, cluster: &ClusterRef, pool: &str) {
    let fleet = &shard.fleet;
    let objects = fleet.cluster(cluster).zip(fleet.pool(cluster, pool));
    if !objects.is_some_and(|(cluster, pool)| ahead::is_on(&cluster, &pool)) {
        return;
    }
    let plan = fleet.plan(cluster, pool);
    for machine in fleet.machines_of_pool(cluster, pool) {
        if !is_deleting(&*machine)
            && (ahead::is_marked(&machine) || plan.verdict(&machine) == Verdict::Drain)
        {
            removal::start_on(shard, &machine);
        }
    }
}
