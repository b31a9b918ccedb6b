//! The view of one workload cluster that all its calls share.
//!
//! Budgets and VolumeAttachments are watched cluster-wide. Nodes and pods are watched Node by Node, so that
//! one drain in a large cluster reads little. Once many Nodes are wanted together, and the cluster is small
//! beside them, one copy of each kind serves them all. Deployments, autoscalers and the pods of a workload or a budget
//! are mirrored only while they are wanted. However much is wanted, each kind takes only a few watches.

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::{policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Client, ResourceExt, api::ListParams, core::Selector};
use moka::sync::Cache;
use offramp::{Failure, ObjectRef, text};
use offramp_disruption::eligibility::selects_on_hash;
use offramp_disruption::selector::{of_policy, of_service};
use offramp_disruption::webhook::DownWebhook;
use offramp_disruption::withdrawal::{LabelRule, Route};
use offramp_disruption::{Labels, budget::Budget, pod};
use offramp_kinds::api::{Namespaced, Readable};
use offramp_kinds::is_deleting;
use tokio::sync::Semaphore;

use crate::down_webhook::{self, RegisteredWebhook};
use crate::mirror::ungrouped;
use crate::watches::{LINGER, Selection, Watches};
use crate::{Mirrored, RecentReads, pods_on, read_label_rules, request, trim};

/// One watch of the whole cluster replaces the watches of single Nodes once this many Nodes were wanted within
/// `LINGER`, provided that the cluster has at most `PODS_PER_WANTED_NODE` pods for each.
const MANY_NODES: usize = 8;
const PODS_PER_WANTED_NODE: usize = 250;
/// A cluster with more pods than this is not watched whole. That bounds the view's memory.
const MAX_WATCHED_PODS: usize = 10_000;
const OWN_WATCHES: usize = 4;
/// Single reads share the connection's rate limit with evictions, and must not crowd them out.
const LOOKUPS_AT_ONCE: usize = 32;
const LOOKUP_LIFE: Duration = Duration::from_secs(10);
/// Long enough for a drain to use what its preview has just read. It is no longer, because somebody who annotates a
/// Deployment and then drains expects the drain to see the annotation.
const SURGE_LOOKUP_LIFE: Duration = Duration::from_secs(2);
/// These take several lists of the whole cluster, which all its drains share.
const LABEL_RULES_LIFE: Duration = Duration::from_secs(5);
const UNREADY: &str = "unready";

/// A Service or NetworkPolicy, with one of its selectors that mentions `pod-template-hash`. A surge changes that
/// label on the pod that it isolates, so such a selector may gain or lose the pod.
pub type HashSelector = (ObjectRef, Selector);

/// What selects the pods of one namespace.
#[derive(Clone)]
pub struct Selectors {
    pub by_hash: Vec<HashSelector>,
    pub routes: Arc<[Route]>,
}

pub struct View {
    client: Client,
    nodes: Watches<Node>,
    pool_nodes: Watches<Node>,
    node_pods: Watches<Pod>,
    workload_pods: Watches<Pod>,
    budgets: Watches<PodDisruptionBudget>,
    attachments: Watches<VolumeAttachment>,
    deployments: Watches<Deployment>,
    autoscalers: Watches<HorizontalPodAutoscaler>,
    wanted_nodes: Cache<String, ()>,
    pod_count: RecentReads<(), Option<usize>>,
    /// By namespace, name and the UID that a pod's owner reference gives.
    daemon_sets: RecentReads<(String, String, String), bool>,
    namespace_labels: RecentReads<String, Labels>,
    read_deployments: RecentReads<(String, String), Option<Arc<Deployment>>>,
    /// By namespace.
    selectors: RecentReads<String, Selectors>,
    label_rules: RecentReads<(), Arc<[LabelRule]>>,
    webhooks: RecentReads<(), Arc<Vec<RegisteredWebhook>>>,
    lookups: Arc<Semaphore>,
}

impl View {
    pub(crate) fn new(client: Client) -> Self {
        let lookups = Arc::new(Semaphore::new(LOOKUPS_AT_ONCE));
        let via = (&client, &lookups);
        let node_of = |pod: &Pod| pod::node(pod).to_owned();
        let attached_to = |it: &VolumeAttachment| it.spec.node_name.clone();
        let full_name = |it: &Deployment| format!("{}/{}", namespace_of(it), it.name_any());
        Self {
            nodes: Watches::new(via, trim::node, Node::name_any, MANY_NODES),
            pool_nodes: Watches::new(via, trim::pool_node, ungrouped, 0),
            node_pods: Watches::new(via, trim::pod, node_of, MANY_NODES),
            workload_pods: Watches::new(via, trim::pod, namespace_of, OWN_WATCHES),
            budgets: Watches::new(via, trim::bookkeeping, ungrouped, 0),
            attachments: Watches::new(via, trim::bookkeeping, attached_to, 0),
            deployments: Watches::new(via, trim::deployment, full_name, OWN_WATCHES),
            autoscalers: Watches::new(via, trim::bookkeeping, namespace_of, OWN_WATCHES),
            wanted_nodes: Cache::builder().time_to_live(LINGER).build(),
            pod_count: RecentReads::new(LOOKUP_LIFE),
            daemon_sets: RecentReads::new(LOOKUP_LIFE),
            namespace_labels: RecentReads::new(Duration::ZERO),
            read_deployments: RecentReads::new(SURGE_LOOKUP_LIFE),
            selectors: RecentReads::new(SURGE_LOOKUP_LIFE),
            label_rules: RecentReads::new(LABEL_RULES_LIFE),
            webhooks: RecentReads::new(LOOKUP_LIFE),
            client,
            lookups,
        }
    }

    pub async fn watch_node(&self, name: &str) -> (Mirrored<Node>, Mirrored<Pod>) {
        if self.is_watched_whole(name).await {
            let nodes = self.nodes.part_of_whole(name);
            return (nodes, self.node_pods.part_of_whole(name));
        }
        let node = self.with_field("metadata.name", name);
        let pods = self.with_field("spec.nodeName", name);
        let node = self.nodes.select(node, ungrouped, "");
        (node, self.node_pods.select(pods, ungrouped, ""))
    }

    /// The pods on a Node, for a caller that looks only once. They come from the watch of the whole cluster if that
    /// is in use, and otherwise from a single list. No watch of the one Node is started.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Arc<Pod>>, Failure> {
        if self.is_watched_whole(node).await {
            let pods = self.node_pods.part_of_whole(node);
            pods.synced().await?;
            return Ok(pods.objects());
        }
        let mut pods = pods_on(&self.client, node).await?;
        pods.iter_mut().for_each(trim::pod);
        Ok(pods.into_iter().map(Arc::new).collect())
    }

    /// With what a maintenance reads of them, which is not what a drain does.
    pub fn all_nodes(&self) -> Mirrored<Node> {
        self.pool_nodes.part_of_whole("")
    }

    pub fn budgets(&self) -> Mirrored<PodDisruptionBudget> {
        self.budgets.part_of_whole("")
    }

    pub fn attachments_of(&self, node: &str) -> Mirrored<VolumeAttachment> {
        self.attachments.part_of_whole(node)
    }

    /// The pods that `labels` matches, on any Node or on none.
    pub fn pods_matching(&self, namespace: &str, labels: &Selector) -> Mirrored<Pod> {
        let selected = self.with_labels(namespace, labels);
        self.workload_pods.select(selected, ungrouped, "")
    }

    /// The pods that `budget` selects and that are not Ready or are terminating, on any Node or on none.
    pub fn unready_pods_of(&self, budget: &Budget) -> Mirrored<Pod> {
        let readiness = |pod: &Pod| {
            if pod::is_ready(pod) && !is_deleting(pod) {
                ""
            } else {
                UNREADY
            }
            .to_owned()
        };
        let selected = self.with_labels(&budget.object.namespace, &budget.selector);
        self.workload_pods.select(selected, readiness, UNREADY)
    }

    pub fn autoscalers_in(&self, namespace: &str) -> Mirrored<HorizontalPodAutoscaler> {
        let all = self.with_labels(namespace, &Selector::default());
        self.autoscalers.select(all, ungrouped, "")
    }

    /// Follows the Deployment of that name, whether or not there is one now. None if no Deployment can have the name.
    pub fn watch_deployment(&self, namespace: &str, name: &str) -> Option<Mirrored<Deployment>> {
        text::check_name("", name).ok()?;
        let named = Selection {
            part: format!("{namespace}/{name}"),
            fields: Some(format!("metadata.name={name}")),
            ..self.with_labels(namespace, &Selector::default())
        };
        Some(self.deployments.select(named, ungrouped, ""))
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
        self.read_deployments.get(key, read).await
    }

    pub async fn selectors(&self, namespace: &str) -> Result<Selectors, Failure> {
        let read = async {
            let _turns = self.lookups.acquire_many(2).await;
            let all = ListParams::default();
            let services = Api::<Service>::namespaced(self.client.clone(), namespace);
            let policies = Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
            let (services, policies) = tokio::try_join!(
                request("listing Services", services.list(&all)),
                request("listing NetworkPolicies", policies.list(&all)),
            )?;
            let mut by_hash: Vec<_> = services.iter().filter_map(of_service).collect();
            by_hash.extend(policies.iter().flat_map(of_policy));
            by_hash.retain(|(_, selector)| selects_on_hash(selector));
            let routes = services.iter().filter_map(Route::of).collect();
            Ok(Selectors { by_hash, routes })
        };
        self.selectors.get(namespace.to_owned(), read).await
    }

    /// Those that may be about the pods of `namespace`.
    pub async fn label_rules(&self, namespace: &str) -> Result<Arc<[LabelRule]>, Failure> {
        let read = read_label_rules(&self.client).map_ok(Arc::from);
        let (rules, labels) = tokio::try_join!(
            self.label_rules.get((), Box::pin(read)),
            self.namespace_labels(namespace)
        )?;
        Ok(LabelRule::in_namespace(&rules, namespace, labels).into())
    }

    /// The webhook that `error` names. If the configurations cannot be listed, only its name is known.
    pub async fn down_webhook(&self, name: &str, error: &str) -> DownWebhook {
        down_webhook::identify_webhook(&self.webhooks().await, name, error)
    }

    /// Those that fail closed. Empty if they cannot be listed.
    pub async fn webhooks(&self) -> Arc<Vec<RegisteredWebhook>> {
        let read = async {
            Ok(Arc::new(
                Box::pin(down_webhook::list(&self.client))
                    .await
                    .unwrap_or_default(),
            ))
        };
        self.webhooks.get((), read).await.unwrap_or_default()
    }

    pub async fn has_daemon_set(
        &self,
        namespace: &str,
        owner: &OwnerReference,
    ) -> Result<bool, Failure> {
        let read = self.look_up_in::<DaemonSet>(namespace, &owner.name);
        let key = (namespace.to_owned(), owner.name.clone(), owner.uid.clone());
        let exists = read.map_ok(|found| found.is_some());
        self.daemon_sets.get(key, exists).await
    }

    pub async fn namespace_labels(&self, name: &str) -> Result<Labels, Failure> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let read = self.look_up(&namespaces, name);
        let read = read.map_ok(|found| found.unwrap_or_default().labels().clone());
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
        if self.node_pods.has_whole() {
            return true;
        }
        self.wanted_nodes.insert(node.to_owned(), ());
        let most_counted = MAX_WATCHED_PODS / PODS_PER_WANTED_NODE;
        let wanted = self.wanted_nodes.iter().take(most_counted).count();
        let is_small = |pods| pods <= wanted * PODS_PER_WANTED_NODE;
        wanted >= MANY_NODES && self.count_pods().await.is_some_and(is_small)
    }

    /// None if the API server does not say.
    pub(crate) async fn count_pods(&self) -> Option<usize> {
        let count = async {
            let pods = Api::<Pod>::all(self.client.clone());
            let page = request("counting pods", pods.list(&ListParams::default().limit(1))).await?;
            let is_last = page.metadata.continue_.is_none_or(|token| token.is_empty());
            let remaining = page.metadata.remaining_item_count.or(is_last.then_some(0));
            Ok(remaining.and_then(|remaining| usize::try_from(remaining).ok()?.checked_add(1)))
        };
        self.pod_count.get((), count).await.ok().flatten()
    }

    /// `value` is not escaped, so it must be a valid name.
    fn with_field<K: Readable>(&self, field: &str, value: &str) -> Selection<K> {
        Selection {
            part: value.to_owned(),
            api: Api::all(self.client.clone()),
            fields: Some(format!("{field}={value}")),
            labels: Selector::default(),
        }
    }

    fn with_labels<K: Namespaced>(&self, namespace: &str, labels: &Selector) -> Selection<K> {
        Selection {
            part: namespace.to_owned(),
            api: Api::namespaced(self.client.clone(), namespace),
            fields: None,
            labels: labels.clone(),
        }
    }
}

fn namespace_of<K: Readable>(object: &K) -> String {
    object.namespace().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::future::join_all;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    /// An API server with that many pods, which counts its watches. A watch of all pods shows one come to `node-499`.
    fn api_server(pods: usize, watches: Arc<AtomicUsize>) -> Client {
        let list = json!({"metadata": {"resourceVersion": "1", "remainingItemCount": pods - 1}, "items": []});
        let pod = json!({"metadata": {"name": "late", "resourceVersion": "2"}, "spec": {"nodeName": "node-499"}});
        let event = json!({"type": "ADDED", "object": pod});
        let serve = move |request: http::Request<Body>| {
            let uri = request.uri().to_string();
            let (delay, body) = if uri.contains("watch=true") {
                let is_new = uri.contains("resourceVersion=1");
                watches.fetch_add(is_new.into(), Ordering::Relaxed);
                let is_of_all_pods = uri.contains("/pods") && !uri.contains("fieldSelector");
                let event = (is_new && is_of_all_pods).then(|| event.clone());
                (Duration::from_secs(1), event)
            } else {
                (Duration::ZERO, Some(list.clone()))
            };
            async move {
                tokio::time::sleep(delay).await;
                let Some(body) = body else {
                    return std::future::pending().await;
                };
                Ok::<_, Infallible>(http::Response::new(Body::from(
                    body.to_string().into_bytes(),
                )))
            }
        };
        Client::new(tower::service_fn(serve), "default")
    }

    #[tokio::test(start_paused = true)]
    async fn five_hundred_nodes_follow_their_pods_on_a_few_watches_in_a_cluster_of_any_size() {
        for size in [1_000, 10_000, 150_000] {
            let watches = Arc::new(AtomicUsize::new(0));
            let view = View::new(api_server(size, watches.clone()));
            let watch = async |index| {
                let (node, pods) = view.watch_node(&format!("node-{index}")).await;
                tokio::try_join!(node.synced(), pods.synced()).unwrap();
                (node, pods)
            };
            let nodes = join_all((0..500).map(watch)).await;
            // The clock is paused, so this ends only once every task is idle.
            tokio::time::sleep(Duration::from_secs(2)).await;
            let with_pods = (0..500).filter(|index| !nodes[*index].1.objects().is_empty());
            assert_eq!(Vec::from_iter(with_pods), [499], "{size} pods");
            let watches = watches.load(Ordering::Relaxed);
            assert!(
                (2..=20).contains(&watches),
                "{watches} watches for {size} pods"
            );
        }
    }
}
