//! One shared connection per workload cluster, kept only while there is work for it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use k8s_openapi::api::{
    core::v1::Secret, policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment,
};
use kube::{Api, Client, Config, client::ClientBuilder};
use offramp::{ClusterRef, ErrorReason, Failure};
use offramp_kinds::api::{ANSWER_TIMEOUT, close_silent_connections};
use offramp_kinds::capi::Cluster;
use parking_lot::Mutex;
use tokio::sync::{Mutex as FairMutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tower::limit::RateLimitLayer;
use tower::timeout::TimeoutLayer;

use crate::{Mirror, absent_is_none, ask_management, kubeconfig};

/// Longer than a usual call, so that the next one finds the watches warm.
const LINGER: Duration = Duration::from_secs(45);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUESTS_PER_SECOND: u64 = 200;
const WRITES_AT_ONCE: usize = 16;

pub struct Workloads {
    management: Client,
    own: Config,
    open: Mutex<HashMap<Option<ClusterRef>, Weak<Workload>>>,
}

/// What a request's cluster resolves to.
pub struct Target {
    /// None for the cluster that the program itself is configured for.
    pub cluster: Option<Cluster>,
    pub workload: Arc<Workload>,
}

pub struct Workload {
    pub client: Client,
    /// The Secret's content, to notice a rotation.
    kubeconfig: Vec<u8>,
    budgets: OnceLock<Mirror<PodDisruptionBudget>>,
    attachments: OnceLock<Mirror<VolumeAttachment>>,
    budget_turns: Mutex<HashMap<String, Weak<FairMutex<()>>>>,
    writes: Arc<Semaphore>,
}

impl Workloads {
    pub fn new(own: Config) -> kube::Result<Self> {
        Ok(Self {
            management: Client::try_from(own.clone())?,
            own,
            open: Mutex::default(),
        })
    }

    pub fn management(&self) -> &Client {
        &self.management
    }

    /// Reads the Cluster and its Secret afresh each time, which needs no right but `get`.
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
        let cluster = self.cluster(name).await?;
        Ok(Target {
            cluster: Some(cluster),
            workload: self.workload(name).await?,
        })
    }

    pub async fn cluster(&self, name: &ClusterRef) -> Result<Cluster, Failure> {
        name.validate()?;
        let clusters = Api::<Cluster>::namespaced(self.management.clone(), &name.namespace);
        let cluster = ask_management(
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

    pub async fn workload(&self, cluster: &ClusterRef) -> Result<Arc<Workload>, Failure> {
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
        let secret = ask_management(&format!("reading {shown}"), secrets.get_opt(&name)).await?;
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
    ) -> kube::Result<Arc<Workload>> {
        let mut open = self.open.lock();
        open.retain(|_, workload| workload.strong_count() > 0);
        let workload = match open
            .get(&key)
            .and_then(Weak::upgrade)
            .filter(|known| known.kubeconfig == kubeconfig)
        {
            Some(workload) => workload,
            None => Arc::new(Workload::new(kubeconfig, config)?),
        };
        open.insert(key, Arc::downgrade(&workload));
        let kept = workload.clone();
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            drop(kept);
        });
        Ok(workload)
    }
}

impl Workload {
    fn new(kubeconfig: Vec<u8>, mut config: Config) -> kube::Result<Self> {
        // kube would retry a 429, which is also how a budget refuses an eviction.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        close_silent_connections(&mut config);
        let pace = RateLimitLayer::new(REQUESTS_PER_SECOND / 4, Duration::from_millis(250));
        Ok(Self {
            client: ClientBuilder::try_from(config)?
                .with_layer(&TimeoutLayer::new(ANSWER_TIMEOUT))
                .with_layer(&pace)
                .build(),
            kubeconfig,
            budgets: OnceLock::new(),
            attachments: OnceLock::new(),
            budget_turns: Mutex::default(),
            writes: Arc::new(Semaphore::new(WRITES_AT_ONCE)),
        })
    }

    /// One watch for all calls to this cluster.
    pub fn budgets(&self) -> Mirror<PodDisruptionBudget> {
        self.budgets
            .get_or_init(|| Mirror::start(Api::all(self.client.clone()), None))
            .clone()
    }

    /// One watch for all calls to this cluster.
    pub fn attachments(&self) -> Mirror<VolumeAttachment> {
        self.attachments
            .get_or_init(|| Mirror::start(Api::all(self.client.clone()), None))
            .clone()
    }

    /// Drains that share a budget take turns at it, first come first served.
    pub async fn turn_at(&self, budget: String) -> OwnedMutexGuard<()> {
        let queue = {
            let mut turns = self.budget_turns.lock();
            turns.retain(|_, queue| queue.strong_count() > 0);
            let queue = turns
                .get(&budget)
                .and_then(Weak::upgrade)
                .unwrap_or_default();
            turns.insert(budget, Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }

    /// Hold this during a write.
    pub async fn write_slot(&self) -> Option<OwnedSemaphorePermit> {
        self.writes.clone().acquire_owned().await.ok()
    }
}
