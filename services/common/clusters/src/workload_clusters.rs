//! One shared connection per workload cluster, kept only while there is work for it.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, Config};
use offramp::{ClusterRef, ErrorReason, Failure};
use offramp_kinds::capi::Cluster;
use offramp_kinds::client;

use crate::lingering::Lingering;
use crate::{RecentReads, WorkloadCluster, absent_is_none, kubeconfig, request_management};

/// How long after its last call a cluster's connections and watches are kept for the next.
const LINGER: Duration = Duration::from_secs(45);
/// Calls for a hundred Machines of one Cluster come together, and would all read the same objects.
pub const MANAGEMENT_READS_SHARED_FOR: Duration = Duration::from_secs(2);

pub struct WorkloadClusters {
    management: Client,
    /// The program's own configuration. It reaches the management cluster, and serves requests that name no Cluster.
    own: Config,
    /// By Cluster and the content of its kubeconfig, so a rotation makes a new connection.
    open: Lingering<(Option<ClusterRef>, Vec<u8>), WorkloadCluster>,
    recent: RecentReads<ClusterRef, Target>,
}

/// What a request's cluster resolves to.
#[derive(Clone)]
pub struct Target {
    /// None for the cluster that the program itself is configured for.
    pub cluster: Option<Cluster>,
    pub workload: Arc<WorkloadCluster>,
}

impl WorkloadClusters {
    pub fn new(own: Config) -> kube::Result<Self> {
        Ok(Self {
            management: client::with_limits(Client::try_from(own.clone())?),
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
        let read = Box::pin(self.resolve(cluster));
        match cluster {
            Some(name) => self.recent.get(name.clone(), read).await,
            None => read.await,
        }
    }

    /// Reads the Cluster and its Secret afresh, which needs no right but `get`.
    pub async fn resolve(&self, cluster: Option<&ClusterRef>) -> Result<Target, Failure> {
        let Some(name) = cluster else {
            let workload = self.connect(None, Vec::new(), self.own.clone());
            let unusable = |_| {
                Failure::new(
                    ErrorReason::KubeconfigInvalid,
                    "the kubeconfig's credentials are not usable",
                )
            };
            return Ok(Target {
                cluster: None,
                workload: workload.map_err(unusable)?,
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
        let cluster = request_management(
            &format!("reading Cluster {name}"),
            absent_is_none(clusters.get(&name.name)),
        )
        .await?;
        cluster.ok_or_else(|| {
            Failure::new(
                ErrorReason::ClusterNotFound,
                format!("Cluster {name} does not exist"),
            )
        })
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
        let invalid = |problem| failure(ErrorReason::KubeconfigInvalid, problem);

        let secrets = Api::<Secret>::namespaced(self.management.clone(), &cluster.namespace);
        let secret =
            request_management(&format!("reading {shown}"), secrets.get_opt(&name)).await?;
        let secret =
            secret.ok_or_else(|| failure(ErrorReason::KubeconfigMissing, "does not exist"))?;
        let bytes = secret
            .data
            .unwrap_or_default()
            .remove("value")
            .ok_or_else(|| invalid("has no key \"value\""))?
            .0;
        let mut config = kubeconfig::parse(&bytes).await.map_err(invalid)?;
        config.headers = self.identifying_headers();
        self.connect(Some(cluster.clone()), bytes, config)
            .map_err(|_| invalid("holds an unusable certificate or key"))
    }

    fn identifying_headers(&self) -> Vec<(HeaderName, HeaderValue)> {
        self.own
            .headers
            .iter()
            .filter(|(name, _)| name == http::header::USER_AGENT)
            .cloned()
            .collect()
    }

    fn connect(
        &self,
        key: Option<ClusterRef>,
        kubeconfig: Vec<u8>,
        config: Config,
    ) -> kube::Result<Arc<WorkloadCluster>> {
        self.open
            .try_get((key, kubeconfig), || WorkloadCluster::new(config))
    }
}
