//! Acting: a task for each object that needs something, which performs what `offramp-decide` says.
//!
//! A task shares nothing with the others but its Cluster's queue and the limits below, so a stalled cluster or a
//! refused patch holds up only itself.

mod calls;
pub(crate) mod hooks;
mod machine_patch;
pub(crate) mod maintenance;
mod queues;
pub(crate) mod records;
pub(crate) mod removal;
pub(crate) mod rollout;
pub(crate) mod scale_down;
mod tasks;
pub(crate) mod teardown;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use kube::api::Patch;
use offramp::BlockerReason;
use offramp::client::{DrainClient, InfraTeardownClient, NodeDeletionClient, ScalePlannerClient};
use offramp_decide::removal::Settings;
use offramp_kinds::api::{Namespaced, ignore_stale};
use offramp_kinds::capi::Machine;
use offramp_kinds::deletion_time;
use offramp_kinds::marks::{self, Annotations, Pin};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::queues::Queues;
use self::tasks::Tasks;
use crate::report::{Events, Metrics};
use crate::watch::{Fleet, Providers};

const HOOK_PATCHES_AT_ONCE: usize = 16;
/// Each handover sets Cluster API to work. With few at once, a management API that falls behind is given less to do.
const HANDOVERS_AT_ONCE: usize = 4;
const SCALE_DOWNS_AT_ONCE: usize = 64;

/// What every shard shares.
pub(crate) struct Context {
    pub client: Client,
    pub drain: DrainClient,
    pub node_deletion: NodeDeletionClient,
    pub scale_planner: Option<ScalePlannerClient>,
    pub infra_teardown: Option<InfraTeardownClient>,
    pub removal_settings: Settings,
    pub teardown_timeout: Duration,
    pub providers: Providers,
    pub events: Events,
    pub metrics: Arc<Metrics>,
}

/// The caches and tasks of one namespace, or of all of them.
pub(crate) struct Shard {
    pub context: Arc<Context>,
    /// None is every namespace.
    pub namespace: Option<String>,
    /// It is there for the NodeMaintenances in offramp's namespace, and watches no Cluster.
    pub is_only_for_own_cluster: bool,
    pub fleet: Arc<Fleet>,
    /// When this process began to lead the shard.
    started: Timestamp,
    removals: Arc<Tasks>,
    pub queues: Queues,
    hooks: Arc<Tasks>,
    scale_downs: Arc<Tasks>,
    teardowns: Arc<Tasks>,
    maintenances: Arc<Tasks>,
    hook_permits: Semaphore,
    handover_permits: Arc<Semaphore>,
    scale_down_permits: Semaphore,
}

impl Shard {
    pub(crate) fn new(
        context: Arc<Context>,
        namespace: Option<String>,
        is_only_for_own_cluster: bool,
        fleet: Arc<Fleet>,
        stop: &CancellationToken,
    ) -> Self {
        let tasks = |job: &'static str| {
            let context = context.clone();
            Tasks::new(stop.clone(), move |object, message| {
                let note = format!(
                    "offramp's task for this {job} crashed, which is a bug, and starts again: {message}"
                );
                context
                    .events
                    .warning(object, &BlockerReason::ServiceFailing.label(), &note);
            })
        };
        Self {
            context: context.clone(),
            namespace,
            is_only_for_own_cluster,
            fleet,
            started: Timestamp::now(),
            removals: tasks("removal"),
            queues: Queues::default(),
            hooks: tasks("hook"),
            scale_downs: tasks("scale-down"),
            teardowns: tasks("teardown"),
            maintenances: tasks("maintenance"),
            hook_permits: Semaphore::new(HOOK_PATCHES_AT_ONCE),
            handover_permits: Arc::new(Semaphore::new(HANDOVERS_AT_ONCE)),
            scale_down_permits: Semaphore::new(SCALE_DOWNS_AT_ONCE),
        }
    }

    fn was_deleted_under_this_leader(&self, machine: &Machine) -> bool {
        deletion_time(machine) > Some(self.started)
    }

    fn covers(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    async fn annotate<K: Namespaced + Default>(
        &self,
        object: &K,
        changes: Annotations,
        pin: Pin,
    ) -> kube::Result<()> {
        self.patch(object, &marks::annotation_patch(object, changes, pin))
            .await
    }

    /// An object that has changed or gone is no error: its watch brings a new decision.
    async fn patch<K: Namespaced + Default>(
        &self,
        object: &K,
        patch: &Patch<Value>,
    ) -> kube::Result<()> {
        ignore_stale(marks::send_patch(&self.context.client, object, patch).await)
    }
}

/// Logs an error, and returns the server's own words if it said any.
fn logged(what: &str, error: &kube::Error) -> String {
    tracing::warn!(%error, "cannot {what}");
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}
