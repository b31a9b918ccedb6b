//! What would block or hurt in a MachineDeployment's next rollout, or in the drain of any one Node.
//!
//! A check changes nothing. One of the `read_*` functions reads the clusters, according to what the request names, and
//! `answer` then forecasts without I/O. Nodes whose Machines are deleting or marked are no room for other Nodes' pods.

mod rollout;

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::Api;
use offramp::scale_planner::v1::{CheckRequest, CheckResponse, Rollout, Severity};
use offramp::{ClusterRef, Failure, text};
use offramp_clusters::{Survey, list_management};
use offramp_forecast::{Forecaster, Model, NodeId, Pace, Reporter, Trouble, unknowns};
use offramp_kinds::capi::{Machine, MachineSet, Pool};
use offramp_kinds::reference;
use offramp_runtime::off_the_runtime;

use crate::Planner;
use crate::machines::{self, DrainStyles};
use crate::plan::{Candidate, deletion_order};
use crate::read::{self, Target};
use crate::refusals::AUTOSCALER_MINIMUM;
use crate::snapshot::WorkloadCluster;

const MAX_FINDINGS: usize = 2000;

/// What is asked, apart from the workload cluster.
#[derive(Default)]
struct Question {
    /// The Cluster's namespace, where its MachineDrainRules are.
    namespace: String,
    /// Nodes that are leaving anyway, and are no room.
    leaving: Vec<String>,
    /// The rollout's limits, and the Nodes that it replaces, in order. None asks about each Node by itself.
    rollout: Option<(Rollout, Vec<String>)>,
    notes: Vec<String>,
}

pub(crate) async fn check(
    planner: &Planner,
    request: CheckRequest,
) -> Result<CheckResponse, Failure> {
    let (workload, question) = match (&request.cluster, request.machine_deployment.as_str()) {
        (None, "") => read_own_cluster(planner).await?,
        (Some(cluster), "") => read_cluster(planner, cluster).await?,
        (cluster, name) => read_rollout(planner, cluster.as_ref(), name).await?,
    };
    off_the_runtime(move || answer(&workload, question)).await
}

async fn read_own_cluster(planner: &Planner) -> Result<(WorkloadCluster, Question), Failure> {
    let connection = planner.workloads.resolve(None).await?.workload;
    let workload = WorkloadCluster {
        survey: Survey::read(&connection.client, &planner.memory).await?,
        styles: DrainStyles::default(),
    };
    let question = Question {
        notes: vec!["No Cluster was named, so no MachineDrainRules apply.".to_owned()],
        ..Question::default()
    };
    Ok((workload, question))
}

async fn read_cluster(
    planner: &Planner,
    name: &ClusterRef,
) -> Result<(WorkloadCluster, Question), Failure> {
    let management = planner.workloads.management();
    let cluster = planner.workloads.cluster(name).await?;
    let machines = machines::list_machines(management, &cluster).await?;
    let sets = Api::<MachineSet>::namespaced(management.clone(), &name.namespace);
    let sets = list_management(&sets, &machines::label_selector(&cluster)).await?;
    let mut workload = read::workload_cluster(
        &planner.workloads,
        &planner.memory,
        &cluster,
        machines.iter(),
    )
    .await?;
    note_autoscaler(&mut workload, sets.iter().map(|set| &set.0));
    let leaving = machines
        .iter()
        .filter(|machine| machines::is_leaving(machine));
    let question = Question {
        namespace: name.namespace.clone(),
        leaving: leaving
            .filter_map(Machine::node_name)
            .map(str::to_owned)
            .collect(),
        rollout: None,
        notes: about_timeouts(&machines).into_iter().collect(),
    };
    Ok((workload, question))
}

async fn read_rollout(
    planner: &Planner,
    cluster: Option<&ClusterRef>,
    name: &str,
) -> Result<(WorkloadCluster, Question), Failure> {
    let state = Target::new(&planner.workloads, cluster, "MachineDeployment", name)?
        .read()
        .await?;
    let rollout = rollout::limits(&state.object, &state.pool)?;
    let machines = state.machines.iter().chain(&state.others);
    let mut workload = read::workload_cluster(
        &planner.workloads,
        &planner.memory,
        &state.cluster,
        machines,
    )
    .await?;
    note_autoscaler(&mut workload, state.sets.iter().chain([&state.pool]));

    let candidates: Vec<_> = state
        .machines
        .iter()
        .map(|machine| Candidate::new(machine, None))
        .collect();
    let candidates: Vec<_> = candidates.iter().collect();
    let order = deletion_order(&candidates, state.own_strategy(), Timestamp::now());
    let nodes = order
        .into_iter()
        .map(|at| candidates[at].node.clone())
        .collect();
    let mut notes = vec!["Each new Machine is taken to be like the one that it replaces: size, zone, labels and taints.".to_owned()];
    notes.extend(about_timeouts(&state.machines));
    let question = Question {
        namespace: state.object.namespace.clone(),
        leaving: state.leaving_elsewhere(),
        rollout: Some((rollout, nodes)),
        notes,
    };
    Ok((workload, question))
}

/// The autoscaler for Cluster API often runs in the management cluster, where only its annotations show.
fn note_autoscaler<'a>(workload: &mut WorkloadCluster, mut pools: impl Iterator<Item = &'a Pool>) {
    if let Some(pool) = pools.find(|pool| pool.annotation(AUTOSCALER_MINIMUM).is_some()) {
        let name = pool
            .deployment()
            .or(pool.metadata.name.as_deref())
            .unwrap_or_default();
        workload.survey.snapshot.autoscaler = Some(format!(
            "the pool {name} has the cluster autoscaler's annotations"
        ));
    }
}

fn about_timeouts(machines: &[Machine]) -> Option<String> {
    let limited: Vec<_> = machines
        .iter()
        .filter(|it| it.drain_timeout().is_some())
        .map(reference)
        .collect();
    if limited.is_empty() {
        return None;
    }
    Some(format!(
        "These have a nodeDrainTimeoutSeconds, after which a blocked drain ends and its pods go down with the Machine: {}.",
        text::capped_list(&limited, 2)
    ))
}

/// Runs the forecast. It does no I/O, but can take long, so it is called off the async runtime.
fn answer(workload: &WorkloadCluster, question: Question) -> Result<CheckResponse, Failure> {
    let objects = &workload.survey.snapshot;
    let known: BTreeSet<&str> = objects.node_names().collect();
    let templates = match &question.rollout {
        Some((rollout, old)) => {
            let existing = old
                .iter()
                .map(String::as_str)
                .filter(|name| known.contains(name));
            // The rollout adds one new Node for each old one, but no more than `replicas`. If the count has just been
            // raised, the Machines that it adds are not counted as room.
            existing.take(rollout.replicas as usize).collect()
        }
        None => Vec::new(),
    };
    let model = Model::new(objects, |node| workload.styles.of(node), &templates)?;
    let find = |names: &[String]| {
        names
            .iter()
            .filter_map(|name| model.node_named(name))
            .collect::<Vec<NodeId>>()
    };
    let mut forecaster = Forecaster::new(&model);
    let mut leaving = find(&question.leaving);
    leaving.sort_unstable();

    let (nodes, troubles) = match &question.rollout {
        Some((rollout, old)) => {
            let pace = Pace::Rollout {
                surge: rollout.max_surge as usize,
                unavailable: rollout.max_unavailable as usize,
            };
            let nodes = find(old);
            forecaster.remove(&leaving)?;
            let troubles = forecaster.foresee(&nodes, pace)?;
            (nodes, troubles)
        }
        None => {
            let nodes: Vec<_> = (0..model.node_count()).collect();
            let staying: Vec<_> = nodes
                .iter()
                .copied()
                .filter(|node| leaving.binary_search(node).is_err())
                .collect();
            let mut troubles = forecaster.foresee(&leaving, Pace::Together)?;
            forecaster.remove(&leaving)?;
            troubles.extend(forecaster.foresee_each(&staying)?);
            (nodes, troubles)
        }
    };
    let mut response = summarise(&Reporter::new(&model, &question.namespace), &troubles);
    response.node_count = count(nodes.len());
    response.rollout = question.rollout.map(|(rollout, _)| rollout);
    response.notes = [question.notes, unknowns(&model, &nodes)].concat();
    response.unchecked = objects.unread.clone();
    let machines_have_nodes = workload.styles.nodes().next().is_some();
    let one_is_found = workload.styles.nodes().any(|node| known.contains(node));
    if machines_have_nodes && !one_is_found {
        let problem = "none of the Machines' Nodes exists, so the Cluster's kubeconfig may be another cluster's";
        response.unchecked.push(problem.to_owned());
    }
    Ok(response)
}

fn summarise(reporter: &Reporter, troubles: &[Trouble]) -> CheckResponse {
    let mut findings = reporter.findings(troubles);
    let blocks = findings
        .iter()
        .filter(|it| it.severity() == Severity::Blocks)
        .count();
    let hurts = findings.len() - blocks;
    findings.truncate(MAX_FINDINGS);
    let blocked: BTreeSet<_> = troubles
        .iter()
        .filter(|it| reporter.blocks(it))
        .map(|it| it.node)
        .collect();
    CheckResponse {
        findings,
        blocks: count(blocks),
        hurts: count(hurts),
        blocked_node_count: count(blocked.len()),
        ..CheckResponse::default()
    }
}

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
