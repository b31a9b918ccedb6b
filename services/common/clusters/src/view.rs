//! The view of one workload cluster that all its calls share.
//!
//! Budgets and VolumeAttachments are watched cluster-wide. Nodes and pods are watched Node by Node, so that
//! one drain in a large cluster reads little. Once many Nodes are wanted together, and the cluster is small
//! beside them, one watch of each kind serves them all. Every watch lingers after its last use.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use k8s_openapi::api::{policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt, api::ListParams};
use offramp::{Failure, text};
use offramp_disruption::{Labels, budget::Budget, pod};
use offramp_kinds::api::Readable;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::lingering::Lingering;
use crate::mirror::{Mirror, Mirrored};
use crate::{Deployments, RecentReads, pods_on, request, trim};

pub(crate) const LINGER: Duration = Duration::from_secs(15);
/// One watch of the whole cluster replaces the watches of single Nodes once this many Nodes were wanted within
/// `LINGER`, provided that the cluster's pods are within the next two limits.
const MANY_NODES: usize = 8;
/// A cluster that is watched whole may have this many pods for each wanted Node.
const PODS_PER_WANTED_NODE: usize = 250;
/// A cluster with more pods than this is not watched whole. That bounds the view's memory.
const MAX_WATCHED_PODS: usize = 10_000;
/// Single reads share the connection's rate limit with evictions, and must not crowd them out.
const LOOKUPS_AT_ONCE: usize = 32;
const LOOKUP_LIFE: Duration = Duration::from_secs(10);
/// The name of the mirror group that holds a budget's unready pods.
const UNREADY: &str = "unready";

/// A Node's name, or None for the whole cluster.
type Scope = Option<String>;

pub struct View {
    client: Client,
    nodes: Lingering<Scope, Mirror<Node>>,
    pods: Lingering<Scope, Mirror<Pod>>,
    /// By namespace and selector.
    selected_pods: Lingering<(String, String), Mirror<Pod>>,
    budgets: Lingering<(), Mirror<PodDisruptionBudget>>,
    attachments: Lingering<(), Mirror<VolumeAttachment>>,
    /// By namespace.
    autoscalers: Lingering<String, Mirror<HorizontalPodAutoscaler>>,
    /// When each Node was last wanted.
    wanted: Mutex<HashMap<String, Instant>>,
    pod_count: RecentReads<(), Option<usize>>,
    /// By namespace, name and the UID that a pod's owner reference gives.
    daemon_sets: RecentReads<(String, String, String), bool>,
    namespace_labels: RecentReads<String, Labels>,
    lookups: Semaphore,
    pub deployments: Deployments,
}

impl View {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            deployments: Deployments::new(client.clone()),
            client,
            nodes: Lingering::new(LINGER),
            pods: Lingering::new(LINGER),
            selected_pods: Lingering::new(LINGER),
            budgets: Lingering::new(LINGER),
            attachments: Lingering::new(LINGER),
            autoscalers: Lingering::new(LINGER),
            wanted: Mutex::default(),
            pod_count: RecentReads::new(LOOKUP_LIFE),
            daemon_sets: RecentReads::new(LOOKUP_LIFE),
            namespace_labels: RecentReads::new(Duration::ZERO),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
        }
    }

    /// The Node of that name, and the pods on it.
    pub async fn watch_node(&self, name: &str) -> (Mirrored<Node>, Mirrored<Pod>) {
        let scope = self.scope_for(name).await;
        let nodes = self.nodes.get(scope.clone(), || {
            Mirror::start(
                self.all(),
                only("metadata.name", &scope),
                trim::node,
                Node::name_any,
            )
        });
        (Mirrored::new(nodes, name), self.watch_pods(scope, name))
    }

    /// The pods on a Node, for a caller that looks only once. They come from the watch of the whole cluster if that
    /// is in use, and otherwise from a single list. No watch of the one Node is started.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Arc<Pod>>, Failure> {
        if self.scope_for(node).await.is_none() {
            let pods = self.watch_pods(None, node);
            pods.synced().await?;
            return Ok(pods.objects());
        }
        let mut pods = pods_on(&self.client, node).await?;
        pods.iter_mut().for_each(trim::pod);
        Ok(pods.into_iter().map(Arc::new).collect())
    }

    pub fn budgets(&self) -> Mirrored<PodDisruptionBudget> {
        let start = || {
            Mirror::start(self.all(), Config::default(), trim::bookkeeping, |_| {
                String::new()
            })
        };
        Mirrored::new(self.budgets.get((), start), "")
    }

    pub fn attachments_of(&self, node: &str) -> Mirrored<VolumeAttachment> {
        let node_of = |attachment: &VolumeAttachment| attachment.spec.node_name.clone();
        let start = || Mirror::start(self.all(), Config::default(), trim::bookkeeping, node_of);
        Mirrored::new(self.attachments.get((), start), node)
    }

    /// The pods that `budget` selects and that are not Ready, on any Node or on none.
    pub fn unready_pods_of(&self, budget: &Budget) -> Mirrored<Pod> {
        let namespace = &budget.object.namespace;
        let readiness = |pod: &Pod| {
            if pod::is_ready(pod) {
                String::new()
            } else {
                UNREADY.to_owned()
            }
        };
        let start = || {
            let selected = Config::default()
                .labels_from(&budget.selector)
                .any_semantic();
            Mirror::start(
                Api::namespaced(self.client.clone(), namespace),
                selected,
                trim::pod,
                readiness,
            )
        };
        let key = (namespace.clone(), budget.selector.to_string());
        Mirrored::new(self.selected_pods.get(key, start), UNREADY)
    }

    pub fn autoscalers_in(&self, namespace: &str) -> Mirrored<HorizontalPodAutoscaler> {
        let start = || {
            let api = Api::namespaced(self.client.clone(), namespace);
            Mirror::start(api, Config::default(), trim::bookkeeping, |_| String::new())
        };
        Mirrored::new(self.autoscalers.get(namespace.to_owned(), start), "")
    }

    pub async fn has_daemon_set(
        &self,
        namespace: &str,
        owner: &OwnerReference,
    ) -> Result<bool, Failure> {
        let daemon_sets = Api::<DaemonSet>::namespaced(self.client.clone(), namespace);
        let read = async { Ok(self.look_up(&daemon_sets, &owner.name).await?.is_some()) };
        self.daemon_sets
            .get(
                (namespace.to_owned(), owner.name.clone(), owner.uid.clone()),
                read,
            )
            .await
    }

    pub async fn namespace_labels(&self, name: &str) -> Result<Labels, Failure> {
        let read = async {
            let namespace = self.look_up(&self.all::<Namespace>(), name).await?;
            Ok(namespace
                .and_then(|namespace| namespace.metadata.labels)
                .unwrap_or_default())
        };
        self.namespace_labels.get(name.to_owned(), read).await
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
        request(
            &format!("reading {} {name}", K::kind(&())),
            api.get_opt(name),
        )
        .await
    }

    fn all<K: Readable>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    fn watch_pods(&self, scope: Scope, node: &str) -> Mirrored<Pod> {
        let node_of = |pod: &Pod| pod::node(pod).to_owned();
        let start = || {
            Mirror::start(
                self.all(),
                only("spec.nodeName", &scope),
                trim::pod,
                node_of,
            )
        };
        Mirrored::new(self.pods.get(scope.clone(), start), node)
    }

    /// Notes that `node` is wanted, and decides whether to read it alone or through the watch of the whole cluster.
    async fn scope_for(&self, node: &str) -> Scope {
        if self.pods.contains(&None) {
            return None;
        }
        let wanted = {
            let mut wanted = self.wanted.lock();
            wanted.retain(|_, when| when.elapsed() < LINGER);
            wanted.insert(node.to_owned(), Instant::now());
            wanted.len()
        };
        let most_pods = (wanted * PODS_PER_WANTED_NODE).min(MAX_WATCHED_PODS);
        if wanted >= MANY_NODES
            && self
                .count_pods()
                .await
                .is_some_and(|count| count <= most_pods)
        {
            return None;
        }
        Some(node.to_owned())
    }

    /// None if the API server does not say.
    async fn count_pods(&self) -> Option<usize> {
        let count = async {
            let page = request(
                "counting pods",
                self.all::<Pod>().list(&ListParams::default().limit(1)),
            )
            .await?;
            Ok(match page.metadata.remaining_item_count {
                Some(remaining) => usize::try_from(remaining + 1).ok(),
                None if page.metadata.continue_.is_none_or(|token| token.is_empty()) => {
                    Some(page.items.len())
                }
                None => None,
            })
        };
        self.pod_count.get((), count).await.ok().flatten()
    }
}

fn only(field: &str, scope: &Scope) -> Config {
    Config {
        field_selector: scope.as_ref().map(|node| format!("{field}={node}")),
        ..Config::default()
    }
}
