//! The flags of `drain`: offramp's own, and those that scripts pass to `kubectl drain`.

use std::time::Duration;

use offramp::Failure;
use offramp::drain::v1::{DrainOptions, SurgeMode};
use offramp_disruption::selector;
use offramp_kinds::marks::surge;
use offramp_kinds::time::parse_duration;
use offramp_runtime::kubeconfig::boolean_as_in_kubectl;

use super::kubectl_flags::KubectlFlags;
use super::time_limit::{DEFAULT_TIMEOUT, TimeLimit};

const EXAMPLES: &str = "Examples:
  kubectl offramp drain worker-1 --delete-emptydir-data
  kubectl offramp drain worker-1 --surge=when-blocked
  kubectl offramp drain --all --dry-run --cluster fleet/prod

Every other flag of kubectl drain is accepted too, or says what to use in its place.";

/// Cordon Nodes and evict their pods, as fast as the budgets allow
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_override_self = true, mut_args(boolean_as_in_kubectl))]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Args {
    /// NAME, node/NAME or machine/NAME. Several are cordoned first, then drained one at a time
    #[arg(value_name = "NODE", group = "which")]
    pub nodes: Vec<String>,
    /// The Nodes that match this label selector
    #[arg(short = 'l', long, group = "which")]
    pub selector: Option<String>,
    /// Every Node
    #[arg(long, group = "which")]
    pub all: bool,
    /// Reach the Nodes through this Cluster's kubeconfig Secret, and honour its MachineDrainRules
    #[arg(long, value_name = "NS/NAME")]
    cluster: Vec<String>,
    /// Change nothing; show what would be evicted, lost or blocked. "server" also asks the admission policies and webhooks
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, ignore_case = true)]
    #[arg(
        default_value = "none",
        default_missing_value = "client",
        hide_default_value = true
    )]
    pub dry_run: DryRun,
    /// How long to try, for each Node (0: for ever) [default: 10m, after any hard deadline or surge timeout]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Evict pods that nothing would recreate
    #[arg(long, value_name = "BOOL")]
    force: Option<bool>,
    /// Evict pods whose emptyDir is then lost
    #[arg(long, alias = "delete-local-data", value_name = "BOOL")]
    delete_emptydir_data: Option<bool>,
    /// Accepted for kubectl's sake: DaemonSet pods are always left
    #[arg(long = "ignore-daemonsets", value_name = "BOOL")]
    _ignore_daemonsets: Option<bool>,
    /// Seconds that each pod gets to stop (negative: its own)
    #[arg(long, value_name = "SECONDS", default_value_t = -1, allow_negative_numbers = true)]
    grace_period: i32,
    /// Evict only the pods that match this label selector
    #[arg(
        long,
        value_name = "SELECTOR",
        default_value = "",
        hide_default_value = true
    )]
    pod_selector: String,
    /// Do not wait for a pod whose deletion is overdue by more than this
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    skip_wait_for_delete_timeout: u32,
    /// Do not wait for volumes to detach
    #[arg(long)]
    skip_volume_wait: bool,
    /// A hard deadline: pods that a budget still holds are deleted in time to be gone by then
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub override_pdbs_after: Option<Duration>,
    /// Start a Deployment's new pod before its old one is evicted: never, when-blocked or always. The annotation
    /// offramp.dev/surge on the Deployment or the Machine wins
    #[arg(long, value_name = "MODE", value_parser = surge::parse_mode)]
    surge: Option<SurgeMode>,
    /// How long a replacement gets to become Ready before its surge is undone [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    surge_timeout: Option<Duration>,
    /// How long a surged pod is out of its Services before it is evicted. With 0 it stays in. The annotation
    /// offramp.dev/withdraw-wait on the Deployment wins [default: 3s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    withdraw_wait: Option<Duration>,
    #[command(flatten)]
    pub(super) kubectl: KubectlFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum DryRun {
    #[value(alias = "false")]
    None,
    #[value(alias = "true")]
    Client,
    Server,
}

impl Args {
    /// Any other repeated flag takes its last value, as in kubectl. For `--cluster` that would silently skip a cluster,
    /// so different values are an error.
    pub(crate) fn cluster(&self) -> Result<Option<&str>, Failure> {
        if self
            .cluster
            .iter()
            .any(|name| Some(name) != self.cluster.first())
        {
            return Err(Failure::invalid("drain takes one --cluster")
                .with_remedy("To check several at once, use kubectl offramp check."));
        }
        Ok(self.cluster.first().map(String::as_str))
    }

    /// None if the Nodes are named. Empty under `--all`.
    pub(crate) fn node_selector(&self) -> Result<Option<String>, Failure> {
        if !self.nodes.is_empty() {
            return Ok(None);
        }
        let text = self.selector.clone().unwrap_or_default();
        let selector = selector::parse(&text).map_err(|problem| {
            Failure::invalid(format!("the Node selector is invalid: {problem}"))
        })?;
        // An unset shell variable must not drain a whole cluster.
        if selector.selects_all() && !self.all {
            return Err(Failure::invalid(
                "the Node selector is empty; --all means every Node",
            ));
        }
        Ok(Some(text))
    }

    fn asks_for_surge(&self) -> bool {
        self.surge.is_some_and(|mode| mode != SurgeMode::Never)
    }

    pub(crate) fn timeout(&self) -> Result<TimeLimit, Failure> {
        let for_surge = self
            .surge_timeout
            .or(self.asks_for_surge().then_some(surge::DEFAULT_TIMEOUT));
        let deadline = self.override_pdbs_after.unwrap_or_default();
        match self.timeout {
            None => Ok(TimeLimit::Default(
                deadline.max(for_surge.unwrap_or_default()) + DEFAULT_TIMEOUT,
            )),
            Some(timeout) if timeout.is_zero() || timeout >= deadline => {
                Ok(TimeLimit::Given(timeout))
            }
            Some(_) => Err(Failure::invalid(
                "--timeout would end the drain before --override-pdbs-after is reached",
            )),
        }
    }

    pub(crate) fn options(&self) -> DrainOptions {
        DrainOptions {
            allow_pods_without_controller: self.force == Some(true),
            allow_local_data_loss: self.delete_emptydir_data == Some(true),
            grace_period_seconds: self.grace_period.try_into().ok(),
            pod_selector: self.pod_selector.clone(),
            override_pdbs_after: self.override_pdbs_after.map(Into::into),
            skip_volume_wait: self.skip_volume_wait,
            leave_remaining_pods: false,
            // kubectl drain lists the pods only once, so it never waits for a pod that comes back. Do the same.
            leave_returning_pods: true,
            skip_wait_for_delete_seconds: self.skip_wait_for_delete_timeout,
            surge: self.surge.unwrap_or_default().into(),
            surge_timeout: self.surge_timeout.map(Into::into),
            withdraw_wait: self.withdraw_wait.map(Into::into),
        }
    }
}
