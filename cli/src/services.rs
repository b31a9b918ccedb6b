//! How a command reaches a service: through its client, over a connection that is remote under `--service`, and
//! otherwise leads to the service's own code in this process, with the user's credentials.

use std::sync::Arc;

use offramp::client::{Connection, DrainClient, NodeDeletionClient, ScalePlannerClient};
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_drain::{Drainer, grpc as drain};
use offramp_node_deletion::grpc as node_deletion;
use offramp_runtime::{Calls, ServiceName};
use offramp_scale_planner::{Planner, grpc as scale_planner};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::session::Session;

/// Two clients of one drain service.
pub(crate) struct DrainClients {
    pub work: DrainClient,
    /// For `EndSurges`, which has to work after an interrupt. A second interrupt ends the process.
    pub clean_up: DrainClient,
}

impl Session {
    pub(crate) async fn drain_clients(&self) -> anyhow::Result<DrainClients> {
        let [work, clean_up] = match self.remote().await? {
            Some(remote) => [remote.clone(), remote],
            None => {
                let drainer =
                    Drainer::new(self.workloads().await?.clone(), SnapshotMemory::unlimited());
                [self.interrupted.clone(), CancellationToken::new()].map(|stop| {
                    Connection::in_process(drain::routes(
                        drainer.clone(),
                        Calls::in_process(drain::NAME, stop),
                    ))
                })
            }
        };
        Ok(DrainClients {
            work: DrainClient::new(work),
            clean_up: DrainClient::new(clean_up),
        })
    }

    pub(crate) async fn node_deletion(&self) -> anyhow::Result<NodeDeletionClient> {
        let routes = async |calls| {
            Ok(node_deletion::routes(
                self.workloads().await?.clone(),
                calls,
            ))
        };
        self.connect(node_deletion::NAME, routes)
            .await
            .map(NodeDeletionClient::new)
    }

    pub(crate) async fn scale_planner(&self) -> anyhow::Result<ScalePlannerClient> {
        let routes = async |calls| {
            let planner =
                Planner::new(self.workloads().await?.clone(), SnapshotMemory::unlimited());
            Ok(scale_planner::routes(planner, calls))
        };
        self.connect(scale_planner::NAME, routes)
            .await
            .map(ScalePlannerClient::new)
    }

    async fn connect(
        &self,
        name: ServiceName,
        routes: impl AsyncFnOnce(Calls) -> anyhow::Result<Routes>,
    ) -> anyhow::Result<Connection> {
        Ok(match self.remote().await? {
            Some(remote) => remote,
            None => Connection::in_process(
                routes(Calls::in_process(name, self.interrupted.clone())).await?,
            ),
        })
    }
}

/// The drain service in this process, for the commands that ignore `--service`. An interrupt does not stop its calls.
pub(crate) fn own_drain(workloads: Arc<WorkloadClusters>) -> DrainClient {
    let drainer = Drainer::new(workloads, SnapshotMemory::unlimited());
    let calls = Calls::in_process(drain::NAME, CancellationToken::new());
    DrainClient::new(Connection::in_process(drain::routes(drainer, calls)))
}
