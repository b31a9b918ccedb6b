//! The flags that every command takes, and the connections that they describe.
//!
//! The kubeconfig is loaded on first use, so a command that needs only `--service` or AWS can run without one.

use std::{path::PathBuf, sync::Arc, time::Duration};

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client, api::PostParams};
use offramp::client::{Connection, Security, Token};
use offramp::{ClusterRef, Failure, text};
use offramp_clusters::{WorkloadClusters, request};
use offramp_kinds::client::REQUEST_LOG;
use offramp_runtime::{Stop, kubeconfig};
use serde::Serialize;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::{fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::page::{self, Format, Page};
use crate::source::Search;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct GlobalArgs {
    #[command(flatten)]
    kubeconfig: kubeconfig::KubeconfigArgs,
    /// The namespace of Cluster API's objects
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// Print the answer as data
    #[arg(short, long, global = true, ignore_case = true, value_name = "FORMAT")]
    output: Option<Format>,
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
    /// Above 0, show each request to an API server
    #[arg(
        short = 'v',
        long = "v",
        global = true,
        value_name = "LEVEL",
        default_value_t = 0,
        hide_default_value = true
    )]
    verbosity: u32,
}

pub(crate) struct Session {
    args: GlobalArgs,
    workloads: OnceCell<Arc<WorkloadClusters>>,
    /// Cancelled by Ctrl-C, SIGTERM, SIGQUIT or SIGHUP, once `catch_interrupts` has been called.
    pub interrupted: CancellationToken,
}

impl Session {
    pub(crate) fn new(args: GlobalArgs) -> Self {
        if args.verbosity > 0 {
            // Only offramp's own log of requests. The libraries' logs can hold credentials.
            let requests = Targets::new().with_target(REQUEST_LOG, LevelFilter::DEBUG);
            let lines = fmt::layer()
                .with_writer(std::io::stderr)
                .with_ansi(false)
                .with_target(false)
                .with_level(false);
            tracing_subscriber::registry()
                .with(lines)
                .with(requests)
                .init();
        }
        Self {
            args,
            workloads: OnceCell::new(),
            interrupted: CancellationToken::new(),
        }
    }

    /// From here on a signal lets the command clean up and report where it stands.
    pub(crate) fn catch_interrupts(&self) -> std::io::Result<()> {
        offramp_runtime::catch_interrupts(&self.interrupted)
    }

    /// Waits for a call. On an interrupt a remote call is dropped, which ends it, and the result is None. A call in
    /// this process is stopped by the interrupt itself, and still answers with what it has done.
    pub(crate) async fn interruptible<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        match self.args.service {
            Some(_) => self.interrupted.run_until_cancelled(call).await,
            None => Some(call.await),
        }
    }

    pub(crate) fn stop_after(&self, duration: Duration) -> Stop {
        Stop::after(duration, self.interrupted.clone())
    }

    /// The client for the kubeconfig's cluster, and for the workload clusters that it manages.
    pub(crate) async fn workloads(&self) -> anyhow::Result<&Arc<WorkloadClusters>> {
        let connect = async || {
            let mut config = kubeconfig::load("kubectl-offramp", &self.args.kubeconfig).await?;
            if self.args.service.is_none() && self.args.tls_server_name.is_some() {
                config
                    .tls_server_name
                    .clone_from(&self.args.tls_server_name);
            }
            // The error of an exec plugin holds the plugin's output, so it is not printed as it is.
            let workloads = WorkloadClusters::new(config)
                .map_err(|error| offramp_clusters::explain("using the kubeconfig", &error))?;
            Ok(Arc::new(workloads))
        };
        self.workloads.get_or_try_init(connect).await
    }

    pub(crate) fn has_kubeconfig(&self) -> bool {
        self.args.kubeconfig.names_a_cluster()
    }

    pub(crate) async fn client(&self) -> anyhow::Result<Client> {
        Ok(self.workloads().await?.management().clone())
    }

    /// The namespace that `-n` names, if any.
    pub(crate) fn chosen_namespace(&self) -> Result<Option<&str>, Failure> {
        self.args
            .namespace
            .as_deref()
            .map(|name| text::check_name("the namespace", name).map(|()| name))
            .transpose()
    }

    /// The current namespace: the one that `-n` names, or else the kubeconfig's.
    pub(crate) async fn namespace(&self) -> anyhow::Result<String> {
        match self.chosen_namespace()? {
            Some(namespace) => Ok(namespace.to_owned()),
            None => Ok(self.client().await?.default_namespace().to_owned()),
        }
    }

    /// `NS/NAME`, or a bare name in the current namespace.
    pub(crate) async fn cluster(&self, name: &str) -> anyhow::Result<ClusterRef> {
        Ok(if name.contains('/') {
            name.parse()?
        } else {
            format!("{}/{name}", self.namespace().await?).parse()?
        })
    }

    pub(crate) async fn optional_cluster(
        &self,
        name: Option<&str>,
    ) -> anyhow::Result<Option<ClusterRef>> {
        match name {
            Some(name) => self.cluster(name).await.map(Some),
            None => Ok(None),
        }
    }

    /// The deployed service, if `--service` names one.
    pub(crate) async fn remote(&self) -> anyhow::Result<Option<Connection>> {
        let Some(url) = &self.args.service else {
            return Ok(None);
        };
        let token = match &self.args.service_account {
            Some(account) => Some(self.token_of(account).await?),
            None => self.args.token_file.clone().map(Token::File),
        };
        let security = Security {
            ca_file: self.args.ca_file.clone(),
            server_name: self.args.tls_server_name.clone(),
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

    /// A `namespace` of None is every namespace.
    pub(crate) async fn search(
        &self,
        namespace: Option<&str>,
        is_watching: bool,
    ) -> anyhow::Result<Search> {
        Ok(Search {
            client: self.client().await?,
            namespace: namespace.map(str::to_owned),
            selectors: Default::default(),
            is_watching,
        })
    }

    pub(crate) fn format(&self) -> Option<Format> {
        self.args.output
    }

    /// Whether `-o` asks for JSON or YAML.
    pub(crate) fn wants_data(&self) -> bool {
        self.args.output.is_some()
    }

    /// Prints `answer` as data if `-o` asks for that, and otherwise as `render` lays it out.
    pub(crate) fn show<T: Serialize>(
        &self,
        answer: &T,
        render: impl FnOnce(&mut Page, &T),
    ) -> anyhow::Result<()> {
        match self.args.output {
            Some(format) => page::print(&format.encode(answer)?),
            None => {
                let mut page = Page::for_stdout();
                render(&mut page, answer);
                page::print(&page.into_text());
            }
        }
        Ok(())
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

/// Splits kubectl's `kind/NAME`. The kind comes back in lower case and singular, without its group.
pub(crate) fn split_kind(argument: &str) -> (Option<String>, &str) {
    let Some((kind, name)) = argument.split_once('/') else {
        return (None, argument);
    };
    let kind = kind.split('.').next().unwrap_or_default().to_lowercase();
    // A short name such as `ms` is not a plural.
    let singular = kind
        .strip_suffix('s')
        .filter(|singular| singular.len() > 2)
        .unwrap_or(&kind);
    (Some(singular.to_owned()), name)
}

pub(crate) fn node_name(argument: &str) -> Result<String, Failure> {
    match split_kind(argument) {
        (Some(kind), _) if kind != "node" && kind != "no" => {
            Err(Failure::invalid(format!("{argument:?} is not a Node")))
        }
        (_, name) => text::check_name("the Node's name", name).map(|()| name.to_owned()),
    }
}
