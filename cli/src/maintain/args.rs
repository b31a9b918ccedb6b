//! The flags of `maintain`.

use std::time::Duration;

use offramp::drain::v1::{DrainOptions, NodeSelection, SurgeMode};
use offramp::{ClusterRef, Failure, ObjectRef};
use offramp_decide::maintenance::Spec;
use offramp_disruption::selector;
use offramp_kinds::marks::{maintenance, pace::Limit, surge};
use offramp_kinds::time::parse_duration;
use sha2::{Digest, Sha256};

const EXAMPLES: &str = "Examples:
  kubectl offramp maintain -l pool=general --max-unavailable 2 --until rebooted -- ssh {} sudo reboot
  kubectl offramp maintain worker-1 --surge=always
  kubectl offramp maintain -l pool=general --dry-run

After Ctrl-C or a kill, the same command carries on.";

/// Take Nodes out a few at a time, run a command for each, and bring them back
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Args {
    /// NAME, node/NAME or machine/NAME
    #[arg(value_name = "NODE", group = "which")]
    pub nodes: Vec<String>,
    /// The Nodes that match this label selector
    #[arg(short = 'l', long, group = "which")]
    selector: Option<String>,
    /// Reach the Nodes through this Cluster's kubeconfig Secret, and keep their Machines from remediation
    #[arg(long, value_name = "NS/NAME")]
    pub cluster: Option<String>,
    /// The value of the label offramp.dev/drained. A run of the same name and Nodes is carried on, whatever its command
    /// [default: made from the Nodes or the selector]
    #[arg(long)]
    name: Option<String>,
    /// How many of the Nodes may be out, cordoned or not Ready at once: a number, or a percentage
    #[arg(long, value_name = "N", default_value = "1", value_parser = Limit::parse)]
    max_unavailable: Limit,
    /// When a Node comes back. "released" is when the command has succeeded, or with no command at restore
    #[arg(
        long,
        value_name = "WHEN",
        default_value = "released",
        ignore_case = true
    )]
    until: Until,
    /// Change nothing; show the order, and what would be evicted, lost or blocked
    #[arg(long)]
    pub dry_run: bool,
    /// Stop, and kill the commands, once no Node has got further for this long (0: never) [default: 10m, but only if a
    /// person is needed and no command runs]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Evict pods that nothing would recreate
    #[arg(long)]
    force: bool,
    /// Evict pods whose emptyDir is then lost
    #[arg(long)]
    delete_emptydir_data: bool,
    /// As in drain
    #[arg(long = "ignore-daemonsets", hide = true)]
    _ignore_daemonsets: bool,
    /// Start a Deployment's new pod before its old one is evicted: never, when-blocked or always
    #[arg(long, value_name = "MODE", value_parser = surge::parse_mode)]
    surge: Option<SurgeMode>,
    /// How long load balancers get to drop an empty Node [default: the Cluster's, or else 0]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub load_balancer_wait: Option<Duration>,
    /// Run directly, with no shell, for each drained Node. {} stands for its name
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Until {
    Released,
    Rebooted,
}

/// Spelt the same however the Nodes or the terms were ordered.
pub(super) fn selection(
    nodes: &[String],
    selector: Option<&str>,
) -> Result<NodeSelection, Failure> {
    let mut names = nodes.to_vec();
    names.sort();
    names.dedup();
    let parsed = selector::parse(selector.unwrap_or_default())
        .map_err(|problem| Failure::invalid(format!("the Node selector is invalid: {problem}")))?;
    if names.is_empty() && parsed.selects_all() {
        return Err(Failure::invalid("the Node selector is empty"));
    }
    let mut terms = Vec::from_iter(parsed.into_iter().map(|it| it.to_string()));
    terms.sort();
    Ok(NodeSelection {
        names,
        selector: terms.join(","),
    })
}

/// The same in every release, since a later one must carry a run on.
fn fingerprint(words: &[&[String]]) -> String {
    let digest = Sha256::digest(words.concat().join("\0"));
    digest
        .iter()
        .take(4)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl Args {
    pub(super) fn spec(&self, cluster: Option<ClusterRef>) -> Result<Spec, Failure> {
        let selection = selection(&self.nodes, self.selector.as_deref())?;
        let until_rebooted = self.until == Until::Rebooted;
        let scope = fingerprint(&[&selection.names, std::slice::from_ref(&selection.selector)]);
        let (name, task) = match &self.name {
            Some(name) if name.contains('/') => {
                return Err(Failure::invalid("--name takes a name with no '/'"));
            }
            Some(name) => (name.clone(), String::new()),
            None => (
                format!("maintain-{scope}"),
                fingerprint(&[&[until_rebooted.to_string()], &self.command]),
            ),
        };
        maintenance::check_request_name(&name)?;
        Ok(Spec {
            subject: ObjectRef::named("Maintenance", &name),
            name,
            task,
            scope,
            runner: format!("{:08x}", fastrand::u32(..)),
            cluster,
            selection,
            limit: self.max_unavailable,
            until_rebooted,
            has_command: !self.command.is_empty(),
            options: DrainOptions {
                allow_pods_without_controller: self.force,
                allow_local_data_loss: self.delete_emptydir_data,
                surge: self.surge.unwrap_or_default().into(),
                ..DrainOptions::default()
            },
            load_balancer_wait: self.load_balancer_wait.unwrap_or_default(),
            gone_nodes: Vec::new(),
        })
    }
}
