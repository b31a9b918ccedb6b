//! The view of one workload cluster that all its calls share.
//!
//! Budgets and VolumeAttachments are watched cluster-wide. Nodes and pods are watched Node by Node, so that
//! one drain in a large cluster reads little. Once many Nodes are wanted together, and the cluster is small
//! beside them, one watch of each kind serves them all. Deployments, autoscalers and the pods of a workload or a budget
//! are mirrored only while they are wanted, on a few watches in all.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::{policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Client, ResourceExt, api::ListParams, core::Selector};
use moka::future::Cache;
use offramp::{Failure, ObjectRef, text};
use offramp_disruption::eligibility::selects_on_hash;
use offramp_disruption::selector::{of_policy, of_service};
use offramp_disruption::{Labels, budget::Budget, pod};
use offramp_kinds::api::{Namespaced, Readable};
use tokio::sync::Semaphore;

use crate::watches::{LINGER, Selection, Watches};
use crate::{Mirrored, pods_on, request, trim};

/// One watch of the whole cluster replaces the watches of single Nodes once this many Nodes were wanted within
/// `LINGER`, provided that the cluster's pods are within the next two limits.
const MANY_NODES: u64 = 8;
/// A cluster that is watched whole may have this many pods for each wanted Node.
const PODS_PER_WANTED_NODE: u64 = 250;
/// A cluster with more pods than this is not watched whole. That bounds the view's memory.
const MAX_WATCHED_PODS: u64 = 10_000;
/// Single reads share the connection's rate limit with evictions, and must not crowd them out.
const LOOKUPS_AT_ONCE: usize = 32;
const LOOKUP_LIFE: Duration = Duration::from_secs(10);
/// Long enough for a drain to use what its preview has just read. It is no longer, because somebody who annotates a
/// Deployment and then drains expects the drain to see the annotation.
const SURGE_LOOKUP_LIFE: Duration = Duration::from_secs(2);
/// The name of the mirror group that holds a budget's unready pods.
const UNREADY: &str = "unready";

/// A Service or NetworkPolicy, with one of its selectors that mentions `pod-template-hash`. A surge changes that
/// label on the pod that it isolates, so such a selector may gain or lose the pod.
pub type HashSelector = (ObjectRef, Selector);

pub struct View {
    client: Client,
    nodes: Watches<Node>,
    pods: Watches<Pod>,
    budgets: Watches<PodDisruptionBudget>,
    attachments: Watches<VolumeAttachment>,
    deployments: Watches<Deployment>,
    autoscalers: Watches<HorizontalPodAutoscaler>,
    wanted_nodes: Cache<String, ()>,
    pod_count: Cache<(), Option<u64>>,
    /// By namespace, name and the UID that a pod's owner reference gives.
    daemon_sets: Cache<(String, String, String), bool>,
    namespace_labels: Cache<String, Labels>,
    read_deployments: Cache<(String, String), Option<Arc<Deployment>>>,
    /// By namespace.
    hash_selectors: Cache<String, Vec<HashSelector>>,
    lookups: Arc<Semaphore>,
}

/// For `try_get_with`: calls that want a key at the same time share one read, and its value is reused for `life`.
pub fn recent_reads<K, V>(life: Duration) -> Cache<K, V>
where
    K: Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    Cache::builder().time_to_live(life).build()
}

impl View {
    pub(crate) fn new(client: Client) -> Self {
        let lookups = Arc::new(Semaphore::new(LOOKUPS_AT_ONCE));
        Self {
            nodes: Watches::new(&client, &lookups, trim::node),
            pods: Watches::new(&client, &lookups, trim::pod),
            budgets: Watches::new(&client, &lookups, trim::bookkeeping),
            attachments: Watches::new(&client, &lookups, trim::bookkeeping),
            deployments: Watches::new(&client, &lookups, trim::deployment),
            autoscalers: Watches::new(&client, &lookups, trim::bookkeeping),
            wanted_nodes: recent_reads(LINGER),
            pod_count: recent_reads(LOOKUP_LIFE),
            daemon_sets: recent_reads(LOOKUP_LIFE),
            namespace_labels: recent_reads(Duration::ZERO),
            read_deployments: recent_reads(SURGE_LOOKUP_LIFE),
            hash_selectors: recent_reads(SURGE_LOOKUP_LIFE),
            client,
            lookups,
        }
    }

    /// The Node of that name, and the pods on it.
    pub async fn watch_node(&self, name: &str) -> (Mirrored<Node>, Mirrored<Pod>) {
        let is_alone = !self.is_watched_whole(name).await;
        let only = |field| is_alone.then(|| (field, name.to_owned()));
        let nodes = self
            .nodes
            .in_cluster(only("metadata.name"), Node::name_any, name);
        (
            nodes,
            self.pods.in_cluster(only("spec.nodeName"), node_of, name),
        )
    }

    /// The pods on a Node, for a caller that looks only once. They come from the watch of the whole cluster if that
    /// is in use, and otherwise from a single list. No watch of the one Node is started.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Arc<Pod>>, Failure> {
        if self.is_watched_whole(node).await {
            let pods = self.pods.in_cluster(None, node_of, node);
            pods.synced().await?;
            return Ok(pods.objects());
        }
        let mut pods = pods_on(&self.client, node).await?;
        pods.iter_mut().for_each(trim::pod);
        Ok(pods.into_iter().map(Arc::new).collect())
    }

    pub fn budgets(&self) -> Mirrored<PodDisruptionBudget> {
        self.budgets.in_cluster(None, ungrouped, "")
    }

    pub fn attachments_of(&self, node: &str) -> Mirrored<VolumeAttachment> {
        self.attachments
            .in_cluster(None, |it| it.spec.node_name.clone(), node)
    }

    /// The pods that `labels` matches, on any Node or on none.
    pub fn pods_matching(&self, namespace: &str, labels: &Selector) -> Mirrored<Pod> {
        self.pods
            .in_namespace(selection(namespace, labels), ungrouped, "")
    }

    /// The pods that `budget` selects and that are not Ready, on any Node or on none.
    pub fn unready_pods_of(&self, budget: &Budget) -> Mirrored<Pod> {
        let readiness = |pod: &Pod| if pod::is_ready(pod) { "" } else { UNREADY }.to_owned();
        let selected = selection(&budget.object.namespace, &budget.selector);
        self.pods.in_namespace(selected, readiness, UNREADY)
    }

    pub fn autoscalers_in(&self, namespace: &str) -> Mirrored<HorizontalPodAutoscaler> {
        let all = selection(namespace, &Selector::default());
        self.autoscalers.in_namespace(all, ungrouped, "")
    }

    /// Follows the Deployment of that name, whether or not there is one now. None if no Deployment can have the name.
    pub fn watch_deployment(&self, namespace: &str, name: &str) -> Option<Mirrored<Deployment>> {
        text::check_name("", name).ok()?;
        let mut named = selection(namespace, &Selector::default());
        named.field = Some(("metadata.name", name.to_owned()));
        Some(self.deployments.in_namespace(named, ungrouped, ""))
    }

    pub async fn read_deployment(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Arc<Deployment>>, Failure> {
        let read = async {
            let mut deployment = self.look_up_in(namespace, name).await?;
            deployment.iter_mut().for_each(trim::deployment);
            Ok(deployment.map(Arc::new))
        };
        let key = (namespace.to_owned(), name.to_owned());
        self.read_deployments
            .try_get_with(key, read)
            .await
            .map_err(Arc::unwrap_or_clone)
    }

    pub async fn hash_selectors(&self, namespace: &str) -> Result<Vec<HashSelector>, Failure> {
        let read = async {
            let _turns = self.lookups.acquire_many(2).await;
            let all = ListParams::default();
            let services = Api::<Service>::namespaced(self.client.clone(), namespace);
            let policies = Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
            let (services, policies) = tokio::try_join!(
                request("listing Services", services.list(&all)),
                request("listing NetworkPolicies", policies.list(&all)),
            )?;
            let mut selectors: Vec<_> = services.iter().filter_map(of_service).collect();
            selectors.extend(policies.iter().flat_map(of_policy));
            selectors.retain(|(_, selector)| selects_on_hash(selector));
            Ok(selectors)
        };
        self.hash_selectors
            .try_get_with_by_ref(namespace, read)
            .await
            .map_err(Arc::unwrap_or_clone)
    }

    pub async fn has_daemon_set(
        &self,
        namespace: &str,
        owner: &OwnerReference,
    ) -> Result<bool, Failure> {
        let read = async {
            Ok(self
                .look_up_in::<DaemonSet>(namespace, &owner.name)
                .await?
                .is_some())
        };
        let key = (namespace.to_owned(), owner.name.clone(), owner.uid.clone());
        self.daemon_sets
            .try_get_with(key, read)
            .await
            .map_err(Arc::unwrap_or_clone)
    }

    pub async fn namespace_labels(&self, name: &str) -> Result<Labels, Failure> {
        let read = async {
            let namespaces = Api::<Namespace>::all(self.client.clone());
            let namespace = self.look_up(&namespaces, name).await?;
            Ok(namespace
                .and_then(|it| it.metadata.labels)
                .unwrap_or_default())
        };
        self.namespace_labels
            .try_get_with_by_ref(name, read)
            .await
            .map_err(Arc::unwrap_or_clone)
    }

    /// Reads one object, or None if it does not exist. The name comes from a field of another object, such as an
    /// owner reference, and may not be a valid name. That also gives None, without a request.
    pub async fn look_up<K: Readable>(
        &self,
        api: &Api<K>,
        name: &str,
    ) -> Result<Option<K>, Failure> {
        if text::check_name("", name).is_err() {
            return Ok(None);
        }
        let _turn = self.lookups.acquire().await;
        let doing = format!("reading {} {name}", K::kind(&()));
        Box::pin(request(&doing, api.get_opt(name))).await
    }

    pub async fn look_up_in<K: Namespaced>(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<K>, Failure> {
        let api = Api::namespaced(self.client.clone(), namespace);
        self.look_up(&api, name).await
    }

    /// Notes that `node` is wanted, and decides whether to read it through the watch of the whole cluster.
    async fn is_watched_whole(&self, node: &str) -> bool {
        if self.pods.has_whole_cluster() {
            return true;
        }
        self.wanted_nodes.insert(node.to_owned(), ()).await;
        self.wanted_nodes.run_pending_tasks().await;
        let wanted = self.wanted_nodes.entry_count();
        let most_pods = (wanted * PODS_PER_WANTED_NODE).min(MAX_WATCHED_PODS);
        wanted >= MANY_NODES
            && self
                .count_pods()
                .await
                .is_some_and(|count| count <= most_pods)
    }

    /// None if the API server does not say.
    async fn count_pods(&self) -> Option<u64> {
        let count = async {
            let pods = Api::<Pod>::all(self.client.clone());
            let page = request("counting pods", pods.list(&ListParams::default().limit(1))).await?;
            let is_last = page.metadata.continue_.is_none_or(|token| token.is_empty());
            let remaining = page.metadata.remaining_item_count.or(is_last.then_some(0));
            Ok::<_, Failure>(remaining.map(|remaining| remaining.unsigned_abs() + 1))
        };
        self.pod_count.try_get_with((), count).await.ok().flatten()
    }
}

fn selection(namespace: &str, labels: &Selector) -> Selection {
    Selection {
        namespace: namespace.to_owned(),
        labels: labels.clone(),
        field: None,
    }
}

fn ungrouped<K>(_: &K) -> String {
    String::new()
}

fn node_of(pod: &Pod) -> String {
    pod::node(pod).to_owned()
}
