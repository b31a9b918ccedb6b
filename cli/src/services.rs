//! How a command reaches a service: through its client, over a connection that is remote under `--service`, and
//! otherwise leads to the service's own code in this process, with the user's credentials.

use std::{path::PathBuf, sync::Arc, time::Duration};

use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::{Api, api::PostParams};
use offramp::client::{
    Connection, DrainClient, InfraTeardownClient, NodeDeletionClient, ScalePlannerClient, Security,
    Token,
};
use offramp::{Failure, text};
use offramp_clusters::{SnapshotMemory, WorkloadClusters, request};
use offramp_drain::{Management, grpc as drain};
use offramp_infra_teardown::{Settings, grpc as infra_teardown};
use offramp_node_deletion::grpc as node_deletion;
use offramp_runtime::{Calls, ServiceName};
use offramp_scale_planner::{Planner, grpc as scale_planner};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::session::Session;

#[derive(clap::Args)]
pub(crate) struct ServiceArgs {
    /// Call a deployed service instead of working in this process
    #[arg(long, global = true, value_name = "URL")]
    service: Option<String>,
    /// The PEM authority that signed the service's certificate
    #[arg(long, global = true, env = "OFFRAMP_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The name in the certificate of --service, or else of the API server, if it is not the URL's host
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// A ServiceAccount token for the audience "offramp"
    #[arg(long, global = true, env = "OFFRAMP_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Request such a token for this ServiceAccount
    #[arg(long, global = true, value_name = "NS/NAME")]
    service_account: Option<String>,
}

impl ServiceArgs {
    pub(crate) fn api_server_name(&self) -> Option<String> {
        self.tls_server_name
            .clone()
            .filter(|_| self.service.is_none())
    }
}

pub(crate) struct InfraTeardown {
    pub client: InfraTeardownClient,
    /// Never changes for a remote service.
    pub progress: infra_teardown::Progress,
    is_remote: bool,
}

impl InfraTeardown {
    /// The deadline of one `Teardown` call. A remote call is short, because it reports its deletions only at its end.
    pub(crate) fn deadline(&self, time_left: Duration) -> Duration {
        match self.is_remote {
            true => Duration::from_secs(20),
            // The service stops a second before the deadline.
            false => time_left
                .max(Duration::from_secs(5))
                .saturating_add(Duration::from_secs(1)),
        }
    }
}

/// Two clients of one drain service.
pub(crate) struct DrainClients {
    pub work: DrainClient,
    /// For calls that have to work after an interrupt, such as `EndSurges`. A second interrupt ends the process.
    pub clean_up: DrainClient,
}

impl Session {
    pub(crate) async fn drain_clients(&self) -> anyhow::Result<DrainClients> {
        let [work, clean_up] = match self.remote().await? {
            Some(remote) => [remote.clone(), remote].map(DrainClient::new),
            None => {
                let shared =
                    Management::new(self.workloads().await?.clone(), SnapshotMemory::unlimited());
                let stops = [self.interrupted.clone(), CancellationToken::new()];
                stops.map(|stop| drain_in_process(shared.clone(), stop))
            }
        };
        Ok(DrainClients { work, clean_up })
    }

    pub(crate) async fn node_deletion(&self) -> anyhow::Result<NodeDeletionClient> {
        let routes = async |calls| {
            let workloads = self.workloads().await?.clone();
            Ok(node_deletion::routes(workloads, calls))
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

    /// `management` and `settings` are only for a service in this process.
    pub(crate) async fn infra_teardown(
        &self,
        management: impl Future<Output = anyhow::Result<Option<Arc<WorkloadClusters>>>>,
        settings: Settings,
    ) -> anyhow::Result<InfraTeardown> {
        let progress = infra_teardown::Progress::default();
        let routes = async |calls| {
            let (management, progress) = (management.await?, Some(progress.clone()));
            Ok(infra_teardown::routes(
                management, settings, progress, calls,
            ))
        };
        Ok(InfraTeardown {
            client: InfraTeardownClient::new(self.connect(infra_teardown::NAME, routes).await?),
            progress,
            is_remote: self.service_args().service.is_some(),
        })
    }

    /// Waits for a call. On an interrupt a remote call is dropped, which ends it, and the result is None. A call in
    /// this process is stopped by the interrupt itself, and still answers with what it has done.
    pub(crate) async fn interruptible<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        match self.service_args().service {
            Some(_) => self.interrupted.run_until_cancelled(call).await,
            None => Some(call.await),
        }
    }

    /// The deployed service, if `--service` names one.
    async fn remote(&self) -> anyhow::Result<Option<Connection>> {
        let args = self.service_args();
        let Some(url) = &args.service else {
            return Ok(None);
        };
        let token = match &args.service_account {
            Some(account) => Some(self.token_of(account).await?),
            None => args.token_file.clone().map(Token::File),
        };
        let security = Security {
            ca_file: args.ca_file.clone(),
            server_name: args.tls_server_name.clone(),
            token,
        };
        Ok(Some(Connection::with_security(url, security)?))
    }

    async fn token_of(&self, account: &str) -> anyhow::Result<Token> {
        let (namespace, name) = account
            .split_once('/')
            .ok_or_else(|| Failure::invalid("--service-account takes NAMESPACE/NAME"))?;
        text::check_name("the ServiceAccount's namespace", namespace)?;
        let accounts = Api::<ServiceAccount>::namespaced(self.client().await?, namespace);
        let name = name.to_owned();
        Ok(Token::Requested(Arc::new(move || {
            Box::pin(request_token(accounts.clone(), name.clone()))
        })))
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

/// Awaits `call`, and shows each change that it makes to `updates`.
pub(crate) async fn with_updates<T, Update>(
    call: impl Future<Output = T>,
    updates: &watch::Sender<Update>,
    mut show: impl FnMut(&Update),
) -> T {
    let (mut call, mut updates) = (std::pin::pin!(call), updates.subscribe());
    loop {
        tokio::select! {
            Ok(()) = updates.changed() => show(&updates.borrow_and_update()),
            answer = &mut call => {
                if updates.has_changed().is_ok_and(|has_changed| has_changed) {
                    show(&updates.borrow());
                }
                return answer;
            }
        }
    }
}

async fn request_token(accounts: Api<ServiceAccount>, name: String) -> Result<String, Failure> {
    let mut wanted = TokenRequest::default();
    wanted.spec.audiences = vec!["offramp".to_owned()];
    let params = PostParams::default();
    let granted = request(
        "requesting a token",
        accounts.create_token_request(&name, &params, &wanted),
    )
    .await?;
    Ok(granted.status.map(|it| it.token).unwrap_or_default())
}

/// The drain service in this process, for the commands that ignore `--service`. An interrupt does not stop its calls.
pub(crate) fn own_drain(workloads: Arc<WorkloadClusters>) -> DrainClient {
    let shared = Management::new(workloads, SnapshotMemory::unlimited());
    drain_in_process(shared, CancellationToken::new())
}

fn drain_in_process(shared: Arc<Management>, stop: CancellationToken) -> DrainClient {
    let calls = Calls::in_process(drain::NAME, stop);
    DrainClient::new(Connection::in_process(drain::routes(shared, calls)))
}
