//! The orchestrator's flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Context;
use clap::builder::BoolishValueParser;
use offramp::client::{Connection, Security, Token};
use offramp_kinds::time::parse_duration;

/// Watches Machines and calls the offramp services.
#[derive(clap::Parser)]
#[command(name = "offramp-orchestrator", version)]
pub struct Args {
    /// The drain service
    #[arg(long, env = "OFFRAMP_DRAIN", value_name = "URL")]
    pub(crate) drain: String,
    /// The node-deletion service
    #[arg(long, env = "OFFRAMP_NODE_DELETION", value_name = "URL")]
    pub(crate) node_deletion: String,
    /// The scale-planner service. Without it the scale-down annotation is ignored
    #[arg(long, env = "OFFRAMP_SCALE_PLANNER", value_name = "URL")]
    pub(crate) scale_planner: Option<String>,
    /// The infra-teardown service. Without it there is no teardown and no fencing
    #[arg(long, env = "OFFRAMP_INFRA_TEARDOWN", value_name = "URL")]
    pub(crate) infra_teardown: Option<String>,

    /// How long a workload API must be unreachable before a Machine goes without a drain (0: never)
    #[arg(
        long,
        env = "OFFRAMP_UNREACHABLE_CLUSTER_TIMEOUT",
        value_name = "DURATION"
    )]
    #[arg(default_value = "5m", value_parser = parse_duration)]
    pub(crate) unreachable_cluster_timeout: Duration,
    /// How long the hook may stay with no evidence that drain is working, before Cluster API goes on alone (0: never)
    #[arg(long, env = "OFFRAMP_FALLBACK_AFTER", value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    pub(crate) fallback_after: Duration,
    /// How long leftovers in AWS may hold a Cluster once its provider has finished
    #[arg(long, env = "OFFRAMP_TEARDOWN_TIMEOUT", value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    pub(crate) teardown_timeout: Duration,

    /// Watch only these namespaces [default: all]
    #[arg(
        long,
        env = "OFFRAMP_NAMESPACES",
        value_name = "A,B",
        value_delimiter = ','
    )]
    pub(crate) namespaces: Vec<String>,
    /// Act only on Clusters that match this label selector
    #[arg(long, env = "OFFRAMP_CLUSTER_SELECTOR", value_name = "SELECTOR", value_parser = offramp_disruption::selector::parse)]
    pub(crate) cluster_selector: Option<kube::core::Selector>,
    /// How long a leader that has gone silent keeps its Lease
    #[arg(long, env = "OFFRAMP_LEASE_DURATION", value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    pub(crate) lease_duration: Duration,

    /// Address for /healthz, /readyz and /metrics
    #[arg(long, env = "OFFRAMP_ADMIN_LISTEN", value_name = "ADDR")]
    pub(crate) admin_listen: Option<SocketAddr>,
    /// Call the services without TLS or a token; loopback addresses only
    #[arg(long, env = "OFFRAMP_INSECURE", value_parser = BoolishValueParser::new())]
    pub(crate) insecure: bool,
    /// The PEM authority that signed the services' certificates
    #[arg(long, env = "OFFRAMP_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A ServiceAccount token for the audience "offramp"
    #[arg(long, env = "OFFRAMP_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl Args {
    pub(crate) fn connect(&self, flag: &str, url: &str) -> anyhow::Result<Connection> {
        let security = Security {
            ca_file: self.ca_file.clone(),
            token: self.token_file.clone().map(Token::File),
            server_name: None,
        };
        let connection =
            Connection::with_security(url, security).with_context(|| flag.to_owned())?;
        if connection.is_secure() {
            anyhow::ensure!(
                self.token_file.is_some(),
                "{flag} is an https URL, which needs --token-file"
            );
        } else {
            anyhow::ensure!(
                self.insecure,
                "{flag} is not an https URL, which needs --insecure"
            );
            anyhow::ensure!(
                connection.is_loopback(),
                "--insecure allows only loopback addresses, and {flag} is {url}"
            );
        }
        Ok(connection)
    }
}
