//! `history`: the removals and maintenances of a period, one line each.
//!
//! Unlike `why`, it has nothing but the records. So one that cannot be read is an error, and never an empty list.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use offramp::{ClusterRef, ErrorReason, Failure, ObjectRef};
use offramp_clusters::explain;
use offramp_kinds::api::has_code;
use offramp_kinds::records::{
    MachineRemoval, NodeMaintenance, OverallOutcome, RETENTION, Wait, waits_that_mattered,
};
use offramp_kinds::{creation_time, reference, time};
use serde::Serialize;

use crate::Ending;
use crate::page::{self, Page};
use crate::removals::is_leaderless;
use crate::session::Session;
use crate::target::{Kind, Target};

const EXAMPLES: &str = "Examples:
  kubectl offramp history
  kubectl offramp history cluster/prod -n fleet --since 7d

A NodeMaintenance is listed for as long as it exists. A run of drain or maintain leaves no record.";

/// List the removals and NodeMaintenances of a period, and how each went
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Only those of cluster/NAME, machinedeployment/NAME, machine/NAME, node/NAME or nodemaintenance/NAME
    #[arg(num_args = 0..=2, conflicts_with = "cluster")]
    target: Vec<String>,
    /// Those that were under way in this much of the past, or since a time such as 2026-03-01T22:00:00Z
    #[arg(long, value_name = "DURATION", default_value = "12h", value_parser = parse_since)]
    since: Timestamp,
    /// Only those of this Cluster
    #[arg(long, value_name = "NS/NAME")]
    cluster: Option<String>,
    /// As in status
    #[arg(short = 'A', long = "all-namespaces", hide = true)]
    _all_namespaces: bool,
}

fn parse_since(text: &str) -> Result<Timestamp, String> {
    let ago = |duration| time::earlier(Timestamp::now(), duration);
    match text.trim().parse() {
        Ok(since) if since > Timestamp::now() => Err("that is in the future".to_owned()),
        Ok(since) => Ok(since),
        Err(_) => time::parse_duration(text).map(ago),
    }
}

#[derive(Serialize)]
struct History {
    since: Timestamp,
    /// The oldest comes first.
    entries: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    /// The Machine or the NodeMaintenance.
    object: ObjectRef,
    /// None is offramp's own cluster.
    cluster: Option<String>,
    start_time: Timestamp,
    /// None while it is in progress.
    end_time: Option<Timestamp>,
    seconds: u64,
    outcome: Vec<OverallOutcome>,
    held_longest_by: Option<LongestWait>,
    #[serde(skip)]
    machine_deployment: String,
    #[serde(skip)]
    nodes: Vec<String>,
}

#[derive(Serialize)]
struct LongestWait {
    reason: String,
    subject: ObjectRef,
    seconds: u64,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    use Kind::*;
    let kinds = [Cluster, MachineDeployment, Machine, Node, NodeMaintenance];
    let target = Target::optional(&args.target, Cluster, session)?;
    let target = match session.optional_cluster(args.cluster.as_deref()).await? {
        Some(ClusterRef { namespace, name }) => Some(Target {
            kind: Cluster,
            namespace: Some(namespace),
            name,
        }),
        None => target.map(|it| it.only(&kinds)).transpose()?,
    };
    let namespace = match &target {
        Some(target) => target.namespace.as_deref(),
        None => session.chosen_namespace()?,
    };
    let mut entries = read(args.since, namespace, session).await?;
    entries.retain(|entry| target.as_ref().is_none_or(|it| entry.is_of(it)));
    entries.sort_by_key(|it| it.start_time);
    let since = args.since;
    if is_leaderless(&session.search(None, false).await?).await {
        page::warn("warning: no orchestrator leads, so nothing is being recorded");
    }
    let of_target = target
        .map(|it| format!(" for {} {}", it.kind, it.name))
        .unwrap_or_default();
    session.show(&History { since, entries }, |page, history| {
        render(page, history, &of_target)
    })?;
    Ok(Ending::Done)
}

async fn read(
    since: Timestamp,
    namespace: Option<&str>,
    session: &Session,
) -> anyhow::Result<Vec<Entry>> {
    let (search, now) = (session.search(namespace, false).await?, Timestamp::now());
    let is_recent = move |end: Option<Timestamp>| end.is_none_or(|end| end >= since);
    let everywhere = search.everywhere();
    let removals = everywhere.open(move |it: &MachineRemoval| is_recent(end_of_removal(it)));
    let removals = removals
        .await
        .map_err(|error| match has_code(&error, 404) {
            true => Failure::new(
                ErrorReason::Unspecified,
                "offramp is not installed in this cluster, so it has no records",
            )
            .with_remedy("Use the management cluster's context."),
            false => explain("listing MachineRemovals", &error),
        })?;
    let maintenances = match search
        .open(move |it: &NodeMaintenance| is_recent(end_of_maintenance(it)))
        .await
    {
        // With no CRD there can be none.
        Err(error) if has_code(&error, 404) => Default::default(),
        listed => listed.map_err(|error| explain("listing NodeMaintenances", &error))?,
    };
    let removals =
        removals.matching(|it| namespace.is_none_or(|namespace| it.spec.namespace == namespace));
    let mut entries = Vec::from_iter(removals.iter().map(|it| Entry::of_removal(it, now)));
    entries.extend(
        maintenances
            .objects()
            .iter()
            .map(|it| Entry::of_maintenance(it, now)),
    );
    Ok(entries)
}

fn end_of_removal(record: &MachineRemoval) -> Option<Timestamp> {
    Some(record.status.as_ref()?.completion_time.as_ref()?.0)
}

fn end_of_maintenance(object: &NodeMaintenance) -> Option<Timestamp> {
    Some(object.status.as_ref()?.completion_time.as_ref()?.0)
}

impl Entry {
    fn of_removal(record: &MachineRemoval, now: Timestamp) -> Self {
        let (spec, status) = (&record.spec, record.status.clone().unwrap_or_default());
        // A record that was restored from a backup is newer than its steps.
        let starts = status
            .steps
            .iter()
            .map(|it| it.start_time.0)
            .chain(creation_time(record));
        let (start_time, end_time) = (starts.min().unwrap_or(now), end_of_removal(record));
        Self {
            object: ObjectRef::new("Machine", &spec.namespace, &spec.machine),
            cluster: Some(spec.cluster_ref().to_string()),
            start_time,
            end_time,
            seconds: time::elapsed(start_time, end_time.unwrap_or(now)).as_secs(),
            outcome: status.overall_outcome(spec.mode),
            held_longest_by: longest(&status.waits, end_time.unwrap_or(now)),
            machine_deployment: spec.machine_deployment.clone(),
            nodes: vec![status.node],
        }
    }

    fn of_maintenance(object: &NodeMaintenance, now: Timestamp) -> Self {
        let status = object.status.clone().unwrap_or_default();
        let (start_time, end_time) = (
            creation_time(object).unwrap_or(now),
            end_of_maintenance(object),
        );
        Self {
            object: reference(object),
            cluster: object.cluster_ref().map(|it| it.to_string()),
            start_time,
            end_time,
            seconds: time::elapsed(start_time, end_time.unwrap_or(now)).as_secs(),
            outcome: status.overall_outcome(),
            held_longest_by: longest(&status.waits, end_time.unwrap_or(now)),
            machine_deployment: String::new(),
            nodes: object.spec.nodes.clone(),
        }
    }

    /// This ignores the target's namespace, because `read` has left out the entries of any other.
    fn is_of(&self, target: &Target) -> bool {
        let name = &target.name;
        match target.kind {
            Kind::Cluster => self.cluster == Some(format!("{}/{name}", self.object.namespace)),
            Kind::MachineDeployment => self.machine_deployment == *name,
            Kind::Node => self.nodes.contains(name),
            kind => self.object.kind == kind.to_string() && self.object.name == *name,
        }
    }

    fn outcome_words(&self) -> Vec<&'static str> {
        let in_progress = self.end_time.is_none().then_some("in progress");
        in_progress
            .into_iter()
            .chain(self.outcome.iter().map(|it| it.name()))
            .collect()
    }
}

fn longest(waits: &[Wait], now: Timestamp) -> Option<LongestWait> {
    waits_that_mattered(waits, now)
        .first()
        .map(|wait| LongestWait {
            reason: wait.reason.clone(),
            subject: (&wait.subject).into(),
            seconds: wait.lasted(now).as_secs(),
        })
}

fn render(page: &mut Page, History { since, entries }: &History, of_target: &str) {
    let brief = |seconds| time::brief(Duration::from_secs(seconds));
    let row = |entry: &Entry| {
        let wait = entry
            .held_longest_by
            .as_ref()
            .map_or("-".to_owned(), |wait| {
                let subject = Some(&wait.subject).filter(|it| **it != entry.object);
                let subject = subject.map(|it| format!(", {it}")).unwrap_or_default();
                format!("{} for {}{subject}", wait.reason, brief(wait.seconds))
            });
        [
            time::moment(entry.start_time),
            entry.cluster.clone().unwrap_or("-".to_owned()),
            format!("{}/{}", entry.object.kind.to_lowercase(), entry.object.name),
            brief(entry.seconds),
            entry.outcome_words().join(", "),
            wait,
        ]
    };
    let mut counts = BTreeMap::<_, usize>::new();
    for word in entries.iter().flat_map(Entry::outcome_words) {
        *counts.entry(word).or_default() += 1;
    }
    let counts = Vec::from_iter(counts.iter().map(|(word, count)| format!("{count} {word}")));
    if entries.is_empty() {
        page.line(&format!(
            "No removal or NodeMaintenance is on record{of_target} since {}.",
            time::moment(*since)
        ));
    } else {
        page.table(
            &[
                "STARTED",
                "CLUSTER",
                "WHAT",
                "TOOK",
                "OUTCOME",
                "HELD LONGEST BY",
            ],
            entries.iter().map(row),
        );
        page.gap();
        page.line(&format!(
            "{} since {}: {}.",
            entries.len(),
            time::moment(*since),
            counts.join(", ")
        ));
    }
    if time::elapsed(*since, Timestamp::now()) > RETENTION + Duration::from_secs(3600) {
        page.line(&format!(
            "A removal's record is kept for {} only.",
            time::brief(RETENTION)
        ));
    }
}
