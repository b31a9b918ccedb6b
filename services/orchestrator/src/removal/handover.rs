//! The patches that hand a deleting Machine over to Cluster API.

use std::time::Duration;

use kube::ResourceExt;
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Pin};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::shard::Shard;

/// A patch that the cache does not show by then is sent again.
const LONGEST_CACHE_LAG: Duration = Duration::from_secs(15);

/// Returns once the cache has something new to decide on.
pub(super) async fn patch(
    shard: &Shard,
    machine: &Machine,
    changes: Annotations,
    wakes: &mut watch::Receiver<()>,
) -> kube::Result<()> {
    let pin = pin_for(machine, &changes);
    shard.annotate(machine, changes.clone(), pin).await?;
    let is_behind = |cached: &Machine| match pin {
        Pin::Version => cached.resource_version() == machine.resource_version(),
        Pin::Uid => changes
            .iter()
            .any(|(key, value)| cached.annotations().get(*key) != value.as_ref()),
    };
    let (namespace, name, uid) = (
        machine.cluster().namespace,
        machine.name_any(),
        machine.uid().unwrap_or_default(),
    );
    let deadline = Instant::now() + LONGEST_CACHE_LAG;
    while shard
        .fleet
        .machine(&namespace, &name, &uid)
        .is_some_and(|cached| is_behind(&cached))
        && timeout_at(deadline, wakes.changed()).await.is_ok()
    {}
    Ok(())
}

/// Cluster API writes to a deleting Machine so often that a busy cache never has its latest version. Only a patch
/// that makes Cluster API skip a step insists on it, so that it cannot land after a release.
fn pin_for(machine: &Machine, changes: &Annotations) -> Pin {
    let excludes = changes.iter().any(|(_, value)| value.is_some());
    if excludes && marks::has_hook(machine) {
        Pin::Version
    } else {
        Pin::Uid
    }
}

#[cfg(test)]
mod tests {
    use offramp_kinds::capi::EXCLUDE_DRAIN;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_patch_that_skips_a_step_needs_the_latest_version() {
        let hooked = from_value(json!({"metadata": {"annotations": {marks::HOOK: ""}}})).unwrap();
        let (unhook, exclude) = ((marks::HOOK, None), (EXCLUDE_DRAIN, Some("uid".to_owned())));
        assert!(matches!(
            pin_for(&hooked, &vec![exclude.clone(), unhook.clone()]),
            Pin::Version
        ));
        assert!(matches!(pin_for(&hooked, &vec![unhook]), Pin::Uid));
        assert!(matches!(
            pin_for(&Machine::default(), &vec![exclude]),
            Pin::Uid
        ));
    }
}
