//! The labels, annotations and hooks that offramp reads from, or puts on, other objects. Together they are called
//! marks.
//!
//! A Cluster's owner opts in with the labels [`MODE`] and [`TEARDOWN`], and the other settings are annotations. A
//! Cluster with the annotation [`RELEASED`] is left alone, whatever its labels say.

pub mod ahead;
pub mod maintenance;
pub mod pace;
mod patches;
mod places;
mod problems;
mod scale_down;
pub mod surge;
mod window;
pub mod withdrawal;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Resource, ResourceExt};
use offramp::{Blocker, BlockerReason, ObjectRef};
pub use patches::*;
pub use places::{misplaced_settings, resembles_a_mark};
pub use problems::{
    invalid_machine_settings, invalid_pool_settings, invalid_settings, parse_switch, still_released,
};
pub use scale_down::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::capi::{self, Cluster, Machine, MachineDeployment};
use crate::{is_true, kubectl, reference, time};

pub const FIELD_MANAGER: &str = "offramp";
/// The orchestrators' Lease, beside the records.
pub const LEASE: &str = "offramp-orchestrator";
/// On that Lease: since when no leader has lasted for a minute. An orchestrator in a crash loop renews the Lease at each
/// start, so the renewals alone would pass for leadership.
pub const UNSTEADY_SINCE: &str = "offramp.dev/unsteady-since";

/// On the orchestrator's ServiceAccount, set by the chart: which Clusters are that installation's, in JSON.
pub const SHARD: &str = "offramp.dev/shard";

// On a Cluster, set by its owner.
pub const MODE: &str = "offramp.dev/mode";
pub const RELEASED: &str = "offramp.dev/released";
pub const CONTROL_PLANE: &str = "offramp.dev/control-plane";
pub const FENCING: &str = "offramp.dev/fencing";
pub const LOAD_BALANCER_WAIT: &str = "offramp.dev/load-balancer-wait";
pub const WAIT_FOR_TARGETS: &str = "offramp.dev/wait-for-targets";
pub const TEARDOWN: &str = "offramp.dev/teardown";
pub const TERMINATE_INSTANCES: &str = "offramp.dev/terminate-instances";
pub const DELETE_PROTECTED: &str = "offramp.dev/delete-protected";
pub const DELETE_VOLUMES: &str = "offramp.dev/delete-volumes";
pub const TRUST_CLUSTER_TAGS: &str = "offramp.dev/trust-cluster-tags";

// On a Cluster or a Machine, set by its owner. The Machine's wins.
pub const OVERRIDE_PDBS_AFTER: &str = "offramp.dev/override-pdbs-after";

// On a DaemonSet's pod, set by its owner.
pub const STOP_LAST: &str = "offramp.dev/stop-last";

/// On a workload or its pods, set by its owner: the causes that `check` is not to fail on, with commas.
pub const ACCEPT: &str = "offramp.dev/accept";

// On a Cluster, set by offramp.
pub const FINALIZER: &str = "offramp.dev/cleanup";

// On a Machine, set by offramp.
pub const HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/offramp";
pub const CONDITION: &str = "offramp.dev/Removing";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Observe,
    Manage,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Observe => "observe",
            Self::Manage => "manage",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TeardownMode {
    Plan,
    Delete,
}

impl TeardownMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Delete => "delete",
        }
    }
}

pub fn teardown_mode(cluster: &Cluster) -> Option<TeardownMode> {
    labelled_teardown_mode(cluster).filter(|_| !is_released(cluster))
}

/// What the label asks for, even if the Cluster is released.
pub fn labelled_teardown_mode(cluster: &Cluster) -> Option<TeardownMode> {
    let label = cluster.labels().get(TEARDOWN)?;
    let mut modes = [TeardownMode::Plan, TeardownMode::Delete].into_iter();
    modes.find(|mode| label.eq_ignore_ascii_case(mode.name()))
}

pub fn has_finalizer(cluster: &Cluster) -> bool {
    cluster.finalizers().iter().any(|name| name == FINALIZER)
}

pub fn is_released(cluster: &Cluster) -> bool {
    cluster.annotations().contains_key(RELEASED)
}

/// The mode in force. None if the Cluster has not opted in or is released, and offramp then leaves it alone.
pub fn cluster_mode(cluster: &Cluster) -> Option<Mode> {
    labelled_mode(cluster).filter(|_| !is_released(cluster))
}

/// What the label asks for, even if the Cluster is released. An unknown value is no opt-in.
pub fn labelled_mode(cluster: &Cluster) -> Option<Mode> {
    let label = cluster.labels().get(MODE)?;
    let modes = [Mode::Observe, Mode::Manage];
    modes
        .into_iter()
        .find(|mode| label.eq_ignore_ascii_case(mode.name()))
}

/// The mode in force for one Machine. A control-plane Machine that is wrongly held stops its whole control plane, so
/// it is only observed unless the Cluster also has `offramp.dev/control-plane: "true"`.
///
/// A label that cannot be understood opts no Machine in. But it may be a typo, which must not lift a hold or the pace.
/// So a Machine that already has the hook stays managed if it is held or its drain is paced.
pub fn machine_mode(
    cluster: &Cluster,
    pool: Option<&MachineDeployment>,
    machine: &Machine,
) -> Option<Mode> {
    let is_misspelt = cluster.labels().contains_key(MODE) && labelled_mode(cluster).is_none();
    if is_misspelt && !is_released(cluster) && has_hook(machine) {
        let is_restricted = pace::is_held(machine) || pace::Pacing::of(cluster, pool).is_set();
        return is_restricted.then_some(Mode::Manage);
    }
    let spared = machine.is_control_plane() && !is_true(cluster, CONTROL_PLANE);
    cluster_mode(cluster).map(|mode| if spared { Mode::Observe } else { mode })
}

/// A duration annotation, or the blocker that says what is wrong with it.
pub fn duration<K: Resource<DynamicType = ()>>(
    object: &K,
    annotation: &str,
) -> Result<Option<Duration>, Box<Blocker>> {
    setting(object, annotation, time::parse_duration)
}

/// The hard deadline: how long a drain respects PodDisruptionBudgets before it deletes the pods that they hold. A
/// Machine's own annotation wins over its Cluster's, even if it is 0 or cannot be understood.
pub fn hard_deadline(
    cluster: Option<&Cluster>,
    machine: Option<&Machine>,
) -> Result<Option<Duration>, Box<Blocker>> {
    let has_own = |machine: &&Machine| machine.annotations().contains_key(OVERRIDE_PDBS_AFTER);
    match (machine.filter(has_own), cluster) {
        (Some(machine), _) => duration(machine, OVERRIDE_PDBS_AFTER),
        (None, Some(cluster)) => duration(cluster, OVERRIDE_PDBS_AFTER),
        (None, None) => Ok(None),
    }
}

/// An annotation as `parse` understands it, or the blocker that says what is wrong with it.
fn setting<K: Resource<DynamicType = ()>, T>(
    object: &K,
    annotation: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Box<Blocker>> {
    let Some(text) = object.annotations().get(annotation) else {
        return Ok(None);
    };
    parse(text).map(Some).map_err(|problem| {
        let message = format!("{annotation}: {problem}");
        invalid_annotation(reference(object), annotation, message)
    })
}

fn invalid_annotation(object: ObjectRef, annotation: &str, message: String) -> Box<Blocker> {
    let remedy = format!(
        "Correct the annotation, or remove it: {}",
        kubectl::remove_annotation(&object, annotation)
    );
    let blocker = Blocker::lasting(BlockerReason::InvalidConfiguration, object, message);
    Box::new(blocker.with_remedy(remedy))
}

/// The holder of the Lease, unless it has expired. This computer's clock may differ from the leader's, so a Lease
/// counts as valid for twice its duration.
pub fn leader(lease: &Lease, now: Timestamp) -> Option<String> {
    let spec = lease.spec.as_ref()?;
    let life = Duration::from_secs(spec.lease_duration_seconds?.unsigned_abs().into());
    let age = time::elapsed(spec.renew_time.as_ref()?.0, now);
    let holder = spec.holder_identity.clone();
    holder.filter(|holder| !holder.is_empty() && age <= life * 2)
}

/// Without the hook, a hold stops nothing.
pub fn has_effective_hold(machine: &Machine) -> bool {
    pace::is_held(machine) && has_hook(machine)
}

pub fn has_hook(machine: &Machine) -> bool {
    machine.annotations().contains_key(HOOK)
}

/// Those of Cluster API's two annotations for skipping the drain and the volume wait that offramp wrote. offramp
/// writes the Machine's UID as the value. A move gives the Machine a new UID, so any value shaped like one counts.
pub fn own_exclusions(machine: &Machine) -> impl Iterator<Item = &'static str> {
    let is_uid = |value: &String| value.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    [capi::EXCLUDE_DRAIN, capi::EXCLUDE_VOLUME_WAIT]
        .into_iter()
        .filter(move |key| machine.annotations().get(*key).is_some_and(is_uid))
}

/// Every annotation that offramp has put on a Machine, but for [`ahead::MARK`], which must outlast the marks on the Node.
pub fn own_annotations(machine: &Machine) -> impl Iterator<Item = &'static str> {
    own_exclusions(machine)
        .chain(has_hook(machine).then_some(HOOK))
        .chain(scale_down_marks(machine))
}
