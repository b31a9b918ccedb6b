//! Patching a Machine's annotations, and waiting for the cache to show it.
//!
//! A task that decided again from the old version of the Machine would send the same patch twice, so it waits for the
//! cache. The wait also paces the patches, each of which sets Cluster API to work: a permit is held during it, so
//! patches slow down when the management API's watches fall behind.

use std::pin::pin;
use std::time::Duration;

use kube::ResourceExt;
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{Annotations, Pin};
use tokio::time::timeout;

use super::Shard;

/// A Machine whose patch hangs, or is undone, must not hold up the others. So the permit is given back after this long
/// at the latest.
const HOLD_PERMIT_FOR: Duration = Duration::from_secs(2);
/// A patch that the cache does not show by then may be sent again.
const LONGEST_CACHE_LAG: Duration = Duration::from_secs(15);

/// Returns once the cache has something new to decide on, or has lagged for too long. `permit` is given back by then.
pub(super) async fn patch_with_permit<Permit>(
    shard: &Shard,
    machine: &Machine,
    changes: Annotations,
    pin: Pin,
    permit: Permit,
) -> kube::Result<()> {
    let mut patching = pin!(patch_and_await_cache(shard, machine, changes, pin));
    let in_time = timeout(HOLD_PERMIT_FOR, &mut patching).await;
    drop(permit);
    match in_time {
        Ok(result) => result,
        Err(_) => patching.await,
    }
}

async fn patch_and_await_cache(
    shard: &Shard,
    machine: &Machine,
    changes: Annotations,
    pin: Pin,
) -> kube::Result<()> {
    let mut updates = shard.fleet.changes(machine.cluster(), machine.uid());
    shard.annotate(machine, changes.clone(), pin).await?;
    let is_behind = |cached: &Machine| match pin {
        Pin::Version => cached.resource_version() == machine.resource_version(),
        Pin::Uid => changes
            .iter()
            .any(|(key, value)| cached.annotations().get(*key) != value.as_ref()),
    };
    let lags = || shard.fleet.latest(machine).is_some_and(|it| is_behind(&it));
    let caught_up = async { while lags() && updates.changed().await.is_ok() {} };
    let _ = timeout(LONGEST_CACHE_LAG, caught_up).await;
    Ok(())
}
