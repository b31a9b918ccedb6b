//! A service's flags and its gRPC listener, with health and reflection.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use kube::{Client, Config};
use offramp_kinds::client::with_limits;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::server::TcpIncoming};
use tonic_health::ServingStatus;

use crate::gate::{AccessOfLargeRequest, Gate};
use crate::{Calls, Program, admin, auth::Reviews, limits::Limits, tls};

/// The largest request of a service that takes no snapshots.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
/// Calls answer and drain streams end as soon as shutdown begins. This only bounds a client that keeps
/// another stream open, such as a health watch.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ServerArgs {
    /// Address for gRPC
    #[arg(
        long,
        env = "OFFRAMP_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:7400"
    )]
    listen: SocketAddr,
    /// Address for /healthz, /readyz and /metrics
    #[arg(long, env = "OFFRAMP_ADMIN_LISTEN", value_name = "ADDR")]
    admin_listen: Option<SocketAddr>,
    /// No TLS and no authentication; loopback addresses only
    #[arg(long, env = "OFFRAMP_INSECURE", value_parser = clap::builder::BoolishValueParser::new())]
    insecure: bool,
    /// PEM certificate chain, reloaded when it changes
    #[arg(long, env = "OFFRAMP_TLS_CERT_FILE", value_name = "FILE")]
    tls_cert_file: Option<PathBuf>,
    /// PEM private key, reloaded when it changes
    #[arg(long, env = "OFFRAMP_TLS_KEY_FILE", value_name = "FILE")]
    tls_key_file: Option<PathBuf>,
    /// Calls at once, beyond which callers get RESOURCE_EXHAUSTED
    #[arg(
        long,
        env = "OFFRAMP_MAX_CALLS",
        value_name = "N",
        default_value_t = 1024
    )]
    max_calls: usize,
    /// Calls at once for one cluster
    #[arg(
        long,
        env = "OFFRAMP_MAX_CALLS_PER_CLUSTER",
        value_name = "N",
        default_value_t = 128
    )]
    max_calls_per_cluster: usize,
}

#[derive(Clone, Copy)]
pub struct ServiceName {
    /// The full name in the protos.
    pub grpc: &'static str,
    /// The resource that RBAC rules name.
    pub resource: &'static str,
}

impl Calls {
    /// For a service whose only caller is this process, which is neither reviewed nor limited. Once `stop` is
    /// cancelled, each call answers with what it has done so far.
    pub fn in_process(name: ServiceName, stop: CancellationToken) -> Self {
        Self::new(name, None, Limits::new(usize::MAX, usize::MAX), stop)
    }
}

pub fn require_loopback(flag: &str, address: Option<SocketAddr>) -> anyhow::Result<()> {
    match address.filter(|address| !address.ip().is_loopback()) {
        Some(address) => {
            bail!("--insecure allows only loopback addresses, and {flag} is {address}")
        }
        None => Ok(()),
    }
}

impl ServerArgs {
    fn acceptor(&self) -> anyhow::Result<Option<TlsAcceptor>> {
        match (
            self.insecure,
            self.tls_cert_file.clone(),
            self.tls_key_file.clone(),
        ) {
            (true, None, None) => {
                require_loopback("--listen", Some(self.listen))?;
                require_loopback("--admin-listen", self.admin_listen)?;
                Ok(None)
            }
            (true, ..) => bail!(
                "--insecure turns TLS off, so it cannot go with --tls-cert-file or --tls-key-file"
            ),
            (false, Some(certificate), Some(key)) => tls::acceptor(certificate, key).map(Some),
            (false, ..) => {
                bail!("give --tls-cert-file and --tls-key-file, or --insecure for loopback use")
            }
        }
    }

    /// Serves `routes` until the program is told to stop. `routes` gets the configuration for the program's own cluster.
    /// `access_of_large_request` is for a service whose requests may be far above `MAX_REQUEST_BYTES`.
    pub async fn serve(
        self,
        program: Program,
        name: ServiceName,
        access_of_large_request: Option<AccessOfLargeRequest>,
        routes: impl FnOnce(Config, Calls) -> anyhow::Result<Routes>,
    ) -> anyhow::Result<()> {
        // The flags are checked before anything else can fail or listen.
        let tls = self.acceptor()?;
        let (config, shutdown) = (program.kube_config().await?, program.shutdown);
        let reviews = match tls {
            Some(_) => Some(Reviews::new(
                with_limits(Client::try_from(config.clone())?),
                name.resource,
            )),
            None => None,
        };
        let limits = Limits::new(self.max_calls, self.max_calls_per_cluster);
        let calls = Calls::new(name, reviews, limits, shutdown.clone());
        let routes = routes(config, calls.clone())?;
        // Health and reflection are added after this, and stay open to all.
        let routes = Gate::new(calls, access_of_large_request).guard(routes);
        let (health, health_service) = tonic_health::server::health_reporter();
        health
            .set_service_status(name.grpc, ServingStatus::Serving)
            .await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(offramp::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                // Without these a client such as grpcurl can show an error's details only as bytes.
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(name.grpc)
                .with_service_name("grpc.health.v1.Health")
        };
        let routes = routes.add_service(health_service);
        let routes = routes
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);

        let connections = TcpIncoming::bind(self.listen)
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        let connections = connections.with_nodelay(Some(true));
        let readiness = admin::serve(self.admin_listen).await?.readiness;
        readiness.set(true);
        tracing::info!(address = %self.listen, tls = tls.is_some(), "serving {}", name.grpc);

        let router = tonic::transport::Server::builder().add_routes(routes);
        let serving = async {
            match tls {
                Some(tls) => {
                    router
                        .serve_with_incoming_shutdown(
                            tls::accept(connections, tls),
                            shutdown.cancelled(),
                        )
                        .await
                }
                None => {
                    router
                        .serve_with_incoming_shutdown(connections, shutdown.cancelled())
                        .await
                }
            }
        };
        let overdue = async {
            shutdown.cancelled().await;
            readiness.set(false);
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            result = serving => Ok(result?),
            () = overdue => Ok(()),
        }
    }
}
