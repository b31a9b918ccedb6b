//! One shared connection per workload cluster, kept only while there is work for it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::TryFutureExt;
use http::header::USER_AGENT;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, Config, client::ClientBuilder};
use offramp::{ClusterRef, ErrorReason, Failure};
use offramp_kinds::capi::Cluster;
use offramp_kinds::client;
use tower::limit::ConcurrencyLimitLayer;

use crate::lingering::Lingering;
use crate::{RecentReads, WorkloadCluster, absent_is_none, kubeconfig, request_management};

/// How long after its last call a cluster's connections and watches are kept for the next.
const LINGER: Duration = Duration::from_secs(45);
/// Calls for a hundred Machines of one Cluster come together, and would all read the same objects.
pub const MANAGEMENT_READS_SHARED_FOR: Duration = Duration::from_secs(2);
/// Each request under way takes a connection, and hundreds of calls can start together.
const MANAGEMENT_REQUESTS_AT_ONCE: usize = 64;

pub struct WorkloadClusters {
    management: Client,
    /// The program's own configuration. It reaches the management cluster, and serves requests that name no Cluster.
    own: Config,
    /// By Cluster and the content of its kubeconfig, so a rotation makes a new connection.
    open: Lingering<(Option<ClusterRef>, Vec<u8>), WorkloadCluster>,
    /// An expired entry stays until the cache is used again, and must not keep a connection open.
    recent: RecentReads<ClusterRef, (Option<Cluster>, Weak<WorkloadCluster>)>,
}

#[derive(Clone)]
pub struct Target {
    /// None for the cluster that the program itself is configured for.
    pub cluster: Option<Cluster>,
    pub workload: Arc<WorkloadCluster>,
}

impl WorkloadClusters {
    pub fn new(own: Config) -> kube::Result<Self> {
        let limit = ConcurrencyLimitLayer::new(MANAGEMENT_REQUESTS_AT_ONCE);
        let management = ClientBuilder::try_from(own.clone())?.with_layer(&limit);
        Ok(Self {
            management: client::with_limits(management.build()),
            own,
            open: Lingering::new(LINGER),
            recent: RecentReads::new(MANAGEMENT_READS_SHARED_FOR),
        })
    }

    pub fn management(&self) -> &Client {
        &self.management
    }

    /// Like `resolve`, but reuses another call's recent result. It is for calls about a Machine, because many of
    /// those arrive together for one Cluster.
    pub async fn resolve_shared(&self, cluster: Option<&ClusterRef>) -> Result<Target, Failure> {
        let read = || Box::pin(self.resolve(cluster));
        let Some(name) = cluster else {
            return read().await;
        };
        let weakly = read().map_ok(|it| (it.cluster, Arc::downgrade(&it.workload)));
        let (cluster, workload) = self.recent.get(name.clone(), weakly).await?;
        match workload.upgrade() {
            Some(workload) => Ok(Target { cluster, workload }),
            None => read().await,
        }
    }

    /// Reads the Cluster and its Secret afresh, which needs no right but `get`.
    pub async fn resolve(&self, cluster: Option<&ClusterRef>) -> Result<Target, Failure> {
        let Some(name) = cluster else {
            let unusable = "the kubeconfig's credentials are not usable";
            let connect = || WorkloadCluster::new(self.own.clone());
            let workload = self.open.try_get((None, Vec::new()), connect);
            let workload =
                workload.map_err(|_| Failure::new(ErrorReason::KubeconfigInvalid, unusable))?;
            return Ok(Target {
                cluster: None,
                workload,
            });
        };
        name.validate()?;
        let (cluster, workload) = tokio::join!(self.cluster(name), self.workload(name));
        Ok(Target {
            cluster: Some(cluster?),
            workload: workload?,
        })
    }

    pub async fn cluster(&self, name: &ClusterRef) -> Result<Cluster, Failure> {
        name.validate()?;
        let clusters = Api::<Cluster>::namespaced(self.management.clone(), &name.namespace);
        let doing = format!("reading Cluster {name}");
        let cluster = request_management(&doing, absent_is_none(clusters.get(&name.name))).await?;
        let missing = format!("Cluster {name} does not exist");
        cluster.ok_or_else(|| Failure::new(ErrorReason::ClusterNotFound, missing))
    }

    pub async fn workload(&self, cluster: &ClusterRef) -> Result<Arc<WorkloadCluster>, Failure> {
        let name = format!("{}-kubeconfig", cluster.name);
        let shown = format!("Secret {}/{name}", cluster.namespace);
        let failure = |reason, problem: &str| {
            let remedy = format!(
                "Put a kubeconfig with embedded credentials under the key \"value\" of {shown}."
            );
            Failure::new(reason, format!("the kubeconfig {shown} {problem}")).with_remedy(remedy)
        };
        let invalid = |problem: &str| failure(ErrorReason::KubeconfigInvalid, problem);

        let secrets = Api::<Secret>::namespaced(self.management.clone(), &cluster.namespace);
        let secret =
            request_management(&format!("reading {shown}"), secrets.get_opt(&name)).await?;
        let secret =
            secret.ok_or_else(|| failure(ErrorReason::KubeconfigMissing, "does not exist"))?;
        let value = secret.data.unwrap_or_default().remove("value");
        let bytes = value.ok_or_else(|| invalid("has no key \"value\""))?.0;
        let mut config = kubeconfig::parse(&bytes).map_err(|problem| invalid(&problem))?;
        config.headers.clone_from(&self.own.headers);
        config.headers.retain(|(name, _)| name == USER_AGENT);
        let key = (Some(cluster.clone()), bytes);
        let workload = self.open.try_get(key, || WorkloadCluster::new(config));
        workload.map_err(|_| invalid("holds an unusable certificate or key"))
    }
}
