//! Builds one Node's observations from the view of the cluster that all calls share.
//!
//! An observation waits for everything but its details. It comes from separate watches, any of which may lag.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{FutureExt, future::try_join_all};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::{policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment};
use kube::ResourceExt;
use offramp::{ErrorReason, Failure};
use offramp_clusters::{Mirrored, View, WorkloadCluster, find_node};
use offramp_disruption::class::{self, Surroundings};
use offramp_disruption::{budget::Budget, pod, rules::Rules};
use offramp_kinds::{api::Readable, reference};

use crate::read::{DetailReader, JobFates, Key, Observation};
use crate::request::node_not_found;

pub(crate) struct Observer {
    workload: Arc<WorkloadCluster>,
    nodes: Mirrored<Node>,
    pods: Mirrored<Pod>,
    budgets: Mirrored<PodDisruptionBudget>,
    attachments: Mirrored<VolumeAttachment>,
    jobs: JobFates,
    pub surroundings: SurroundingsReader,
    pub details: DetailReader,
}

impl Observer {
    /// Starts the watches that are not running yet, without waiting for them.
    pub(crate) async fn start(workload: Arc<WorkloadCluster>, node: &str) -> Self {
        let budgets = workload.view.budgets();
        let attachments = workload.view.attachments_of(node);
        let (nodes, pods) = workload.view.watch_node(node).await;
        Self {
            nodes,
            pods,
            budgets,
            attachments,
            jobs: JobFates::default(),
            surroundings: SurroundingsReader::default(),
            details: DetailReader::new(workload.clone()),
            workload,
        }
    }

    pub(crate) async fn changed(&mut self) {
        tokio::select! {
            () = self.nodes.changed() => {}
            () = self.pods.changed() => {}
            () = self.budgets.changed() => {}
            () = self.attachments.changed() => {}
            () = self.details.changed() => {}
        }
    }

    /// `target` is the Node as it was proven to be the one to drain.
    pub(crate) async fn observe(&mut self, target: &Node) -> Result<Observation, Failure> {
        tokio::try_join!(self.nodes.synced(), self.pods.synced())?;
        let node = self.current(target).await?;
        let pods = self.pods.objects();
        let (surroundings, budgets, may_see_attachments, ()) = tokio::try_join!(
            self.surroundings.read(&self.workload.view, &pods),
            budgets_for(&self.budgets, &pods),
            is_allowed(&self.attachments),
            self.jobs.read(&self.workload.view, &pods).map(Ok),
        )?;
        let attachments = may_see_attachments.then(|| self.attachments.objects());
        Ok(Observation {
            node,
            pods,
            budgets,
            attachments: attachments.unwrap_or_default(),
            surroundings,
            jobs: self.jobs.clone(),
            details: Arc::new(self.details.known()),
            isolating: BTreeMap::new(),
        })
    }

    /// A watch that was already running may not show a new Node yet, so only the API server can say that it is gone.
    async fn current(&self, target: &Node) -> Result<Arc<Node>, Failure> {
        let name = target.name_any();
        let is_target = |node: &Arc<Node>| node.uid() == target.uid();
        if let Some(node) = self.nodes.get("", &name).filter(is_target) {
            return Ok(node);
        }
        let node = find_node(&self.workload.client, &name, "").await?;
        node.map(Arc::new)
            .filter(is_target)
            .ok_or_else(|| node_not_found(&reference(target)))
    }
}

pub(crate) async fn budgets_for(
    budgets: &Mirrored<PodDisruptionBudget>,
    pods: &[Arc<Pod>],
) -> Result<Vec<Budget>, Failure> {
    if !is_allowed(budgets).await? {
        return Ok(Vec::new());
    }
    let namespaces: BTreeSet<&str> = pods.iter().map(|pod| pod::namespace(pod)).collect();
    let relevant = namespaces
        .into_iter()
        .flat_map(|namespace| budgets.in_namespace(namespace));
    Ok(relevant.filter_map(|budget| Budget::new(&budget)).collect())
}

/// Waits for a watch's first list, and returns false if the right to it is missing.
///
/// kubectl needs no right to budgets or attachments, so a drain goes on without them too. The API server still guards
/// each eviction, and the Node's status still lists its volumes.
async fn is_allowed<K: Readable>(watched: &Mirrored<K>) -> Result<bool, Failure> {
    match watched.synced().await {
        Ok(()) => Ok(true),
        Err(failure) if failure.reason == ErrorReason::MissingPermission => Ok(false),
        Err(failure) => Err(failure),
    }
}

/// Reads each DaemonSet and namespace once, when a pod first refers to it, and all of them side by side.
#[derive(Default)]
pub(crate) struct SurroundingsReader {
    known: Arc<Surroundings>,
    daemon_sets_read: BTreeSet<Key>,
}

impl SurroundingsReader {
    pub(crate) fn set_rules(&mut self, rules: Rules) {
        let known = Arc::make_mut(&mut self.known);
        known.rules = rules;
        known.namespace_labels.clear();
    }

    pub(crate) async fn read(
        &mut self,
        view: &View,
        pods: &[Arc<Pod>],
    ) -> Result<Arc<Surroundings>, Failure> {
        let mut owners = BTreeMap::new();
        let mut namespaces = BTreeSet::new();
        for pod in pods {
            let unread = class::daemon_set(pod).filter(|key| !self.daemon_sets_read.contains(key));
            owners.extend(unread.zip(pod::controller(pod)));
            let namespace = pod::namespace(pod);
            if self.known.rules.need_namespace_labels()
                && !self.known.namespace_labels.contains_key(namespace)
            {
                namespaces.insert(namespace);
            }
        }
        let daemon_sets = owners
            .iter()
            .map(|(key, it)| view.has_daemon_set(&key.0, it));
        let labels = namespaces.iter().map(|name| view.namespace_labels(name));
        let (exist, labels) = tokio::try_join!(try_join_all(daemon_sets), try_join_all(labels))?;
        for (key, exists) in owners.into_keys().zip(exist) {
            if !exists {
                let known = Arc::make_mut(&mut self.known);
                known.missing_daemon_sets.insert(key.clone());
            }
            self.daemon_sets_read.insert(key);
        }
        for (name, labels) in namespaces.into_iter().zip(labels) {
            let known = Arc::make_mut(&mut self.known);
            known.namespace_labels.insert(name.to_owned(), labels);
        }
        Ok(self.known.clone())
    }
}
