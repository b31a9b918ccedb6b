//! What would block or hurt in a MachineDeployment's next rollout, or in the drain of any one Node.
//!
//! A check changes nothing. One of the `read_*` functions reads the clusters, according to what the request names. A
//! rehearsal adds the API server's answers to dry runs, and `answer` then forecasts without I/O. Nodes whose Machines are
//! deleting or marked are no room for other Nodes' pods.

mod estimate;
mod policies;
mod removals;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use offramp::scale_planner::v1::{CheckRequest, CheckResponse, Rollout, Severity};
use offramp::{Blocker, ClusterRef, ErrorReason, Failure, text};
use offramp_clusters::{Rehearsal, Survey, read_label_rules};
use offramp_forecast::{
    Departure, DrainStyle, Forecaster, Model, NodeId, Reporter, WithdrawalTerms, dropped_requests,
    unknowns,
};
use offramp_kinds::capi::{self, Cluster, Machine, MachineDeployment, MachineSet, Pool};
use offramp_kinds::marks::{self, ahead, pace::Pacing, withdrawal};
use offramp_kinds::{creation_time, reference};
use offramp_runtime::{Stop, off_the_runtime};
use removals::Removals;

use crate::candidate::{Candidate, deletion_order};
use crate::input::Workload;
use crate::machines::{self, DrainStyles};
use crate::plan::count_of;
use crate::read::Planner;

const MAX_FINDINGS: usize = 2000;
const MAX_NAMED_NODES: usize = 5000;

/// What is asked, apart from the workload cluster.
#[derive(Default)]
struct Question {
    /// The Cluster's namespace, where its MachineDrainRules are.
    namespace: String,
    /// Nodes that are leaving anyway, and are no room.
    leaving: Vec<String>,
    /// The rollout's limits, and the Nodes that it replaces, in order. None asks about each Node by itself.
    rollout: Option<(Rollout, Vec<String>)>,
    /// Unless this is empty, only these Nodes are judged.
    only: Vec<String>,
    speed: Option<estimate::Terms>,
    removals: Removals,
    /// The Cluster's own setting.
    withdraw_wait: Option<Duration>,
    notes: Vec<String>,
}

pub(crate) async fn check(
    planner: &Planner,
    request: CheckRequest,
    stop: Stop,
) -> Result<CheckResponse, Failure> {
    let subjects = [
        !request.machine_deployment.is_empty(),
        !request.nodes.is_empty(),
        request.control_plane,
    ];
    if subjects.into_iter().filter(|is_named| *is_named).count() > 1 {
        return Err(Failure::invalid(
            "name only one of machine_deployment, nodes and control_plane",
        ));
    }
    if request.nodes.len() > MAX_NAMED_NODES {
        return Err(Failure::invalid(format!(
            "name at most {MAX_NAMED_NODES} Nodes"
        )));
    }
    let (mut workload, mut question) = match (&request.cluster, request.machine_deployment.as_str())
    {
        (None, "") if request.control_plane => {
            return Err(Failure::invalid("name the control plane's Cluster"));
        }
        (None, "") => read_own_cluster(planner).await?,
        (Some(cluster), "") => read_cluster(planner, cluster, request.control_plane).await?,
        (cluster, name) => read_rollout(planner, cluster.as_ref(), name).await?,
    };
    check_exist(&request.nodes, &workload)?;
    question.only = request.nodes;
    let client = &planner
        .workloads
        .resolve(request.cluster.as_ref())
        .await?
        .workload
        .client;
    question
        .notes
        .extend(policies::read_policies(client, &mut workload.survey.snapshot).await?);
    let withdrawals = WithdrawalTerms {
        wait: question.withdraw_wait.unwrap_or(withdrawal::DEFAULT_WAIT),
        rules: read_label_rules(client)
            .await
            .map_err(|failure| failure.message),
    };
    let mut rehearsal = Rehearsal::default();
    if request.rehearse {
        let probes;
        (probes, workload, question) = off_the_runtime(move || {
            let (model, nodes) = model(&workload, &question)?;
            Ok((model.probes(&nodes), workload, question))
        })
        .await?;
        // The other half of the time is the forecast's.
        let snapshot = &mut workload.survey.snapshot;
        rehearsal = Rehearsal::run(client, probes, stop.remaining() / 2, snapshot).await;
    } else {
        let note = "Nothing was rehearsed, so a webhook, policy or quota may refuse what this check lets pass.";
        rehearsal.notes.push(note.to_owned());
    }
    question.notes.extend(rehearsal.notes);
    let mut response =
        off_the_runtime(move || answer(&workload, &question, &withdrawals, &stop)).await?;
    response.rehearsed_count = count_of(rehearsal.answered);
    response.unrehearsed_count = count_of(rehearsal.unanswered);
    response.unchecked.extend(rehearsal.unchecked);
    Ok(response)
}

/// A misspelt name must not pass as a Node with nothing on it.
fn check_exist(nodes: &[String], workload: &Workload) -> Result<(), Failure> {
    let known: BTreeSet<&str> = workload.survey.snapshot.node_names().collect();
    match nodes.iter().find(|name| !known.contains(name.as_str())) {
        Some(name) => Err(Failure::new(
            ErrorReason::NodeNotFound,
            format!("Node {name} does not exist"),
        )),
        None => Ok(()),
    }
}

async fn read_own_cluster(planner: &Planner) -> Result<(Workload, Question), Failure> {
    let connection = planner.workloads.resolve(None).await?.workload;
    let workload = Workload {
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
    follows_control_plane: bool,
) -> Result<(Workload, Question), Failure> {
    let cluster = planner.workloads.cluster(name).await?;
    let machines = planner.list::<Machine>(&cluster).await?;
    let sets = planner.list::<MachineSet>(&cluster).await?;
    let mut workload = planner.workload(&cluster, machines.iter()).await?;
    note_autoscaler(&mut workload, sets.iter().map(|set| &set.0));
    let mut question = Question {
        namespace: name.namespace.clone(),
        leaving: machines::leaving_nodes(&machines),
        rollout: None,
        only: Vec::new(),
        speed: None,
        withdraw_wait: withdraw_wait(&cluster),
        removals: Removals::read(
            planner.workloads.management(),
            &cluster,
            None,
            machines.iter(),
        )
        .await,
        notes: about_timeouts(&machines).into_iter().collect(),
    };
    // Only notes come of these, so the check goes on without them.
    let pools = planner
        .list::<MachineDeployment>(&cluster)
        .await
        .unwrap_or_default();
    question
        .notes
        .extend(about_settings(&cluster, None, &pools, &machines));
    if follows_control_plane {
        let (members, others): (Vec<_>, Vec<_>) =
            machines.into_iter().partition(Machine::is_control_plane);
        question.rollout = Some(control_plane_rollout(name, members)?);
        question.leaving = machines::leaving_nodes(&others);
        let assumption = "The control plane is taken to add a Machine like its oldest, and then to remove that one, in turn.";
        question.notes.push(assumption.to_owned());
    }
    Ok((workload, question))
}

/// As a KubeadmControlPlane rolls by default. Each provider has a kind of its own, so its object is not read.
fn control_plane_rollout(
    cluster: &ClusterRef,
    mut members: Vec<Machine>,
) -> Result<(Rollout, Vec<String>), Failure> {
    if members.is_empty() {
        let message = format!("the control plane of Cluster {cluster} has no Machines");
        return Err(Failure::new(ErrorReason::MachineNotFound, message));
    }
    members.sort_by_key(creation_time);
    let rollout = Rollout {
        replicas: count_of(members.len()),
        max_surge: 1,
        max_unavailable: 0,
    };
    let nodes = members
        .iter()
        .filter_map(Machine::node_name)
        .map(str::to_owned);
    Ok((rollout, nodes.collect()))
}

async fn read_rollout(
    planner: &Planner,
    cluster: Option<&ClusterRef>,
    name: &str,
) -> Result<(Workload, Question), Failure> {
    let target = planner.target(cluster, "MachineDeployment", name)?;
    let state = target.read().await?;
    let rollout = capi::rollout_limits(&state.object, &state.pool)?;
    let mut workload = planner
        .workload(&state.cluster, state.all_machines())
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
    let assumption = "Each new Machine is taken to be like the one that it replaces: size, zone, labels and taints.";
    let mut notes = vec![assumption.to_owned()];
    notes.extend(about_timeouts(&state.machines));
    let pool = MachineDeployment(state.pool.clone());
    let speed = estimate::Terms::new(
        &state.cluster,
        &pool,
        &state.machines,
        state.all_machines().count(),
    );
    notes.extend(about_speed(&state.cluster, &pool, speed.is_some()));
    notes.extend(about_settings(
        &state.cluster,
        Some(&pool),
        &[],
        &state.machines,
    ));
    let question = Question {
        namespace: state.object.namespace.clone(),
        leaving: machines::leaving_nodes(&state.others),
        rollout: Some((rollout, nodes)),
        only: Vec::new(),
        speed,
        withdraw_wait: withdraw_wait(&state.cluster),
        removals: Removals::read(
            planner.workloads.management(),
            &state.cluster,
            Some(&pool),
            state.all_machines(),
        )
        .await,
        notes,
    };
    Ok((workload, question))
}

/// The autoscaler for Cluster API often runs in the management cluster, where only its annotations show.
fn note_autoscaler<'a>(workload: &mut Workload, mut pools: impl Iterator<Item = &'a Pool>) {
    if let Some(pool) = pools.find(|pool| pool.is_autoscaled()) {
        let name = pool
            .deployment()
            .or(pool.metadata.name.as_deref())
            .unwrap_or_default();
        workload.survey.snapshot.autoscaler = Some(format!(
            "the pool {name} has the cluster autoscaler's annotations"
        ));
    }
}

fn withdraw_wait(cluster: &Cluster) -> Option<Duration> {
    marks::duration(cluster, withdrawal::WAIT).ok().flatten()
}

fn about_speed(cluster: &Cluster, pool: &MachineDeployment, has_estimate: bool) -> Vec<String> {
    let pacing = Pacing::of(cluster, Some(pool));
    let has_window = pacing.cluster.windows.is_some() || pacing.pool.windows.is_some();
    let notes = [
        (
            pool.is_replaced_by_hand(),
            "There is no estimate, because under OnDelete a person sets the pace.",
        ),
        (
            !has_estimate && !pool.is_replaced_by_hand(),
            "There is no estimate, because no Machine shows how long it took to boot.",
        ),
        (
            has_estimate && has_window,
            "The estimate leaves out the time for which a drain window is closed.",
        ),
        (
            ahead::is_on(cluster, pool) && pool.is_autoscaled(),
            "Nothing is drained ahead, because an autoscaler owns the pool.",
        ),
    ];
    let notes = notes.into_iter().filter(|(applies, _)| *applies);
    notes.map(|(_, note)| note.to_owned()).collect()
}

/// A limit or a window of the Cluster or of the `checked` pool that cannot be understood is a finding instead.
fn about_settings(
    cluster: &Cluster,
    checked: Option<&MachineDeployment>,
    other_pools: &[MachineDeployment],
    machines: &[Machine],
) -> Vec<String> {
    let pacing = Pacing::of(cluster, checked);
    let mut problems = marks::invalid_settings(cluster);
    let pools = checked.into_iter().chain(other_pools);
    problems.extend(pools.flat_map(|it| marks::invalid_pool_settings(it, Some(cluster))));
    // A template gives all its Machines the same mistake, so the first stands for the rest.
    let mut seen = BTreeSet::new();
    let of_machines = machines
        .iter()
        .flat_map(|it| marks::invalid_machine_settings(it, Some(cluster)));
    problems.extend(of_machines.filter(|it| seen.insert(it.message.clone())));
    problems.retain(|problem| pacing.invalid().all(|it| it != problem));
    let note = |it: Blocker| {
        format!(
            "A setting of {} cannot be used: {}.",
            it.object.unwrap_or_default(),
            it.message
        )
    };
    problems
        .into_iter()
        .map(|it| text::escape_backticks(&note(it)))
        .collect()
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

/// The model, and the Nodes that are judged.
fn model<'a>(
    workload: &'a Workload,
    question: &Question,
) -> Result<(Model<'a>, Vec<NodeId>), Failure> {
    let objects = &workload.survey.snapshot;
    // The rollout adds one new Node for each old one, but no more than `replicas`. If the count has just been raised,
    // the Machines that it adds are not counted as room.
    let known: BTreeSet<&str> = objects.node_names().collect();
    let mut templates = Vec::new();
    if let Some((rollout, old)) = &question.rollout {
        let existing = old.iter().filter_map(|name| known.get(name.as_str()));
        templates.extend(existing.take(rollout.replicas as usize));
    }
    let unhooked = question.removals.unhooked_nodes();
    let style_of = |node: &str| {
        let style = workload.styles.of(node);
        DrainStyle {
            surge: style.surge.filter(|_| !unhooked.contains(node)),
            ..style
        }
    };
    let model = Model::new(objects, style_of, &templates)?;
    let nodes = match &question.rollout {
        Some((_, old)) => model.nodes_named(old),
        None if question.only.is_empty() => (0..model.node_count()).collect(),
        None => model.nodes_named(&question.only),
    };
    Ok((model, nodes))
}

/// Runs the forecast. It does no I/O, but can take long, so it is called off the async runtime.
fn answer(
    workload: &Workload,
    question: &Question,
    withdrawals: &WithdrawalTerms,
    stop: &Stop,
) -> Result<CheckResponse, Failure> {
    let (model, nodes) = model(workload, question)?;
    let is_stopped = || stop.remaining().is_zero();
    let mut forecaster = Forecaster::new(&model).until(&is_stopped);
    let mut leaving = model.nodes_named(&question.leaving);
    leaving.sort_unstable();
    let of_leaving = forecaster.foresee(&leaving, Departure::Together)?;
    forecaster.remove(&leaving)?;
    let troubles = match &question.rollout {
        Some((rollout, _)) => {
            let departure = Departure::Rollout {
                surge: rollout.max_surge as usize,
                unavailable: rollout.max_unavailable as usize,
            };
            forecaster.foresee(&nodes, departure)?
        }
        None => {
            let mut staying = nodes.clone();
            staying.retain(|node| leaving.binary_search(node).is_err());
            let mut troubles = of_leaving.clone();
            troubles.retain(|it| question.only.is_empty() || nodes.contains(&it.node));
            [troubles, forecaster.foresee_each(&staying)?].concat()
        }
    };

    let reporter = Reporter::new(&model, &question.namespace);
    let mut findings = reporter.findings(&troubles);
    let mut blocked = reporter.add_other_denials(&mut findings, &nodes);
    blocked.extend(
        troubles
            .iter()
            .filter(|it| reporter.blocks(it))
            .map(|it| it.node),
    );
    let mut blocked: BTreeSet<_> = blocked
        .into_iter()
        .map(|node| model.node_name(node))
        .collect();
    let judged: BTreeSet<_> = nodes.iter().map(|node| model.node_name(*node)).collect();
    let holding = of_leaving
        .iter()
        .filter(|it| it.kind.holds_the_drain() && reporter.blocks(it));
    let holds: HashMap<_, _> = holding.map(|it| (model.node_name(it.node), it)).collect();
    let forecast_for = |node: &str| holds.get(node).map(|it| reporter.finding(it));
    for (finding, nodes) in question
        .removals
        .findings(|node| judged.contains(node), forecast_for)
    {
        blocked.extend(
            nodes
                .into_iter()
                .filter(|_| finding.severity() == Severity::Blocks),
        );
        findings.push(finding);
    }
    let settings = &workload.survey.snapshot.settings;
    findings
        .iter_mut()
        .for_each(|it| it.accepted = settings.accepts(it));
    findings.sort_by_key(|it| (it.accepted, it.severity, it.cause));
    let counted = findings.partition_point(|it| !it.accepted);
    let blocks = findings[..counted].partition_point(|it| it.severity() == Severity::Blocks);
    let (hurts, accepted) = (counted - blocks, findings.len() - counted);
    findings.truncate(MAX_FINDINGS);
    Ok(CheckResponse {
        findings,
        blocks: count_of(blocks),
        hurts: count_of(hurts),
        accepted: count_of(accepted),
        node_count: count_of(nodes.len()),
        blocked_node_count: count_of(blocked.len()),
        rollout: question.rollout.as_ref().map(|(rollout, _)| *rollout),
        estimate: (question.speed.as_ref().zip(question.rollout.as_ref()))
            .map(|(terms, (rollout, _))| estimate::estimate(terms, *rollout, &model.moves(&nodes))),
        notes: [
            question.notes.clone(),
            settings.problems.iter().cloned().collect(),
            unknowns(&model, &nodes),
            dropped_requests(&model, &nodes, withdrawals),
        ]
        .concat(),
        unchecked: [reporter.unchecked(&troubles), unread(workload, &model)].concat(),
        ..CheckResponse::default()
    })
}

fn unread(workload: &Workload, model: &Model) -> Vec<String> {
    let mut unread = workload.survey.snapshot.unread.clone();
    let machines_have_nodes = workload.styles.nodes().next().is_some();
    if machines_have_nodes
        && !workload
            .styles
            .nodes()
            .any(|node| model.node_named(node).is_some())
    {
        let problem = "none of the Machines' Nodes exists, so the Cluster's kubeconfig may be another cluster's";
        unread.push(problem.to_owned());
    }
    unread
}
