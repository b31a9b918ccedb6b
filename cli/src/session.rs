//! The flags that every command takes, and the connections that they describe.
//!
//! The kubeconfig is loaded on first use, so a command that needs only `--service` or AWS can run without one.

use std::sync::Arc;

use kube::Client;
use offramp::{ClusterRef, Failure, text};
use offramp_clusters::WorkloadClusters;
use offramp_kinds::client::REQUEST_LOG;
use offramp_runtime::kubeconfig;
use serde::Serialize;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::{fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::page::{self, Format, Page};
use crate::services::ServiceArgs;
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
    #[command(flatten)]
    service: ServiceArgs,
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

    /// The client for the kubeconfig's cluster, and for the workload clusters that it manages.
    pub(crate) async fn workloads(&self) -> anyhow::Result<&Arc<WorkloadClusters>> {
        let connect = async || {
            let mut config = kubeconfig::load("kubectl-offramp", &self.args.kubeconfig).await?;
            config.tls_server_name = self
                .args
                .service
                .api_server_name()
                .or(config.tls_server_name);
            // The error of an exec plugin holds the plugin's output, so it is not printed as it is.
            let workloads = WorkloadClusters::new(config)
                .map_err(|error| offramp_clusters::explain("using the kubeconfig", &error))?;
            Ok(Arc::new(workloads))
        };
        self.workloads.get_or_try_init(connect).await
    }

    pub(crate) fn service_args(&self) -> &ServiceArgs {
        &self.args.service
    }

    pub(crate) fn has_kubeconfig(&self) -> bool {
        self.args.kubeconfig.names_a_cluster()
    }

    pub(crate) async fn client(&self) -> anyhow::Result<Client> {
        Ok(self.workloads().await?.management().clone())
    }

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
