//! Putting the pre-drain hook on a Machine, and taking it off one that offramp does not manage.

use std::sync::Arc;

use kube::Resource;
use offramp::BlockerReason;
use offramp_decide::{Backoff, hooks};
use offramp_kinds::api::is_refusal;
use offramp_kinds::capi::{Cluster, Machine};
use offramp_kinds::marks::{Annotations, Pin};
use offramp_kinds::{Decoded, reference};

use super::Shard;
use super::machine_patch::patch_with_permit;
use super::tasks::{Trigger, back_off};

pub(crate) fn follow(shard: &Arc<Shard>, machine: &Decoded<Machine>) {
    if wanted_changes(shard, machine).is_empty() {
        return;
    }
    let (object, tasks) = (machine.object_ref(&()), &shard.hooks);
    let (shard, machine) = (shard.clone(), Arc::new(machine.object.clone()));
    let work = move |trigger| run(shard.clone(), machine.clone(), trigger);
    tasks.ensure(object, work);
}

fn wanted_changes(shard: &Shard, machine: &Decoded<Machine>) -> Annotations {
    let cluster = shard.fleet.cluster(&machine.cluster());
    let is_foreign = |cluster: &Decoded<Cluster>| shard.fleet.is_in_other_shard(cluster);
    if cluster.as_deref().is_some_and(is_foreign) {
        return Vec::new();
    }
    let pool = shard.fleet.pool_of(machine);
    hooks::changes(
        machine,
        cluster.as_deref(),
        pool.as_ref().map(|it| &it.object),
    )
}

async fn run(shard: Arc<Shard>, machine: Arc<Machine>, trigger: Arc<Trigger>) {
    let mut backoff = Backoff::default();
    let mut has_reported = false;
    while let Err(error) = patch_once(&shard, &machine, &trigger).await {
        tracing::warn!(%error, machine = %reference(&*machine), "cannot put the hook on or take it off");
        if is_refusal(&error) && !has_reported {
            let note =
                format!("offramp cannot put its hook on or take it off, and keeps trying: {error}");
            let (events, reason) = (&shard.context.events, BlockerReason::PatchRefused.label());
            events.warning(machine.object_ref(&()), &reason, &note);
            has_reported = true;
        }
        back_off(&mut backoff).await;
    }
}

async fn patch_once(shard: &Shard, machine: &Machine, trigger: &Trigger) -> kube::Result<()> {
    let permit = shard.hook_permits.acquire().await;
    trigger.clear();
    let Some(machine) = shard.fleet.latest(machine) else {
        return Ok(());
    };
    let changes = wanted_changes(shard, &machine);
    if changes.is_empty() {
        return Ok(());
    }
    patch_with_permit(shard, &machine, changes, Pin::Version, permit).await
}
