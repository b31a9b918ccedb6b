//! A Cluster's teardown: a record while it lives, a finalizer, and the sweep once its provider signals.

mod plan;
mod report;
mod task;

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp_kinds::capi::Cluster;
use offramp_kinds::records::{ClusterTeardown, ClusterTeardownSpec};
use offramp_kinds::{capa, marks};
use tokio_util::sync::CancellationToken;

use crate::records::{self, Record};
use crate::{shard::Shard, tasks::Tasks};

pub(crate) struct Teardowns {
    shard: Arc<Shard>,
    tasks: Arc<Tasks>,
}

impl Teardowns {
    pub(crate) fn new(shard: Arc<Shard>, stop: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            shard,
            tasks: Tasks::new(stop),
        })
    }

    pub(crate) fn follow(&self, cluster: &Cluster) {
        let wanted =
            marks::teardown_mode(cluster).is_some() && capa::network_owner(cluster).is_some();
        let due = marks::has_finalizer(cluster)
            || (wanted && self.shard.context.infra_teardown.is_some());
        if due && !cluster.is_paused() && !cluster.is_moving() {
            let name = cluster.to_ref();
            self.start(ClusterTeardownSpec {
                namespace: name.namespace,
                cluster: name.name,
                cluster_uid: cluster.uid().unwrap_or_default(),
            });
        }
    }

    /// Closes the records of Clusters that went while no orchestrator ran.
    pub(crate) async fn resume(&self) {
        self.shard.fleet.synced().await;
        let unfinished = |record: &ClusterTeardown| {
            record.completion_time().is_none() && self.shard.covers(&record.spec.namespace)
        };
        match records::select(&self.shard.context.client, unfinished).await {
            Ok(records) => records
                .into_iter()
                .for_each(|record| self.start(record.spec)),
            Err(error) => tracing::warn!(%error, "cannot list the teardowns in progress"),
        }
    }

    fn start(&self, spec: ClusterTeardownSpec) {
        let shard = self.shard.clone();
        self.tasks
            .ensure(spec.cluster_uid.clone(), Timestamp::now(), async move {
                task::run(&shard, spec).await
            });
    }
}
