//! The life of a long-running program: telemetry up, work, signals, telemetry flushed.

use std::process::ExitCode;
use std::time::Duration;

use kube::Client;
use offramp_kinds::client::with_limits;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tower::timeout::Timeout;

use crate::{kubeconfig, telemetry};

pub struct Program {
    name: &'static str,
    /// Cancelled on SIGTERM or SIGINT.
    pub shutdown: CancellationToken,
}

impl Program {
    /// A client, with connections of its own, for the cluster that the program is configured for. It dials
    /// on first use, and fails a request whose answer has not begun within `answer_timeout`.
    pub async fn kube_client(&self, answer_timeout: Duration) -> anyhow::Result<Client> {
        let client = with_limits(Client::try_from(self.kube_config().await?)?);
        let namespace = client.default_namespace().to_owned();
        let send = tower::service_fn(move |request| {
            let client = client.clone();
            async move { client.send(request).await }
        });
        Ok(Client::new(Timeout::new(send, answer_timeout), namespace))
    }

    pub async fn kube_config(&self) -> anyhow::Result<kube::Config> {
        kubeconfig::load(self.name, &kubeconfig::KubeconfigArgs::default()).await
    }
}

pub fn run<Work>(name: &'static str, work: impl FnOnce(Program) -> Work) -> ExitCode
where
    Work: Future<Output = anyhow::Result<()>>,
{
    match run_to_end(name, work) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!(
                "{name}: {}",
                offramp::text::printable(&format!("{error:#}"))
            );
            ExitCode::FAILURE
        }
    }
}

fn run_to_end<Work>(name: &'static str, work: impl FnOnce(Program) -> Work) -> anyhow::Result<()>
where
    Work: Future<Output = anyhow::Result<()>>,
{
    // These programs wait on the network. A thread per core of a large Node would only cost memory.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let _context = runtime.enter();
    let telemetry = telemetry::start(name)?;
    let shutdown = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals = signal(kind)?;
        let shutdown = shutdown.clone();
        runtime.spawn(async move {
            signals.recv().await;
            shutdown.cancel();
        });
    }
    let result = runtime.block_on(work(Program { name, shutdown }));
    telemetry.flush();
    result
}

/// The name of the Pod that the program runs in.
pub fn pod_name() -> String {
    std::env::var("HOSTNAME").unwrap_or_else(|_| "offramp".to_owned())
}
