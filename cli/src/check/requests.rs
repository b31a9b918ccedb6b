//! Turning the arguments of `check` into one request for each cluster.

use kube::Api;
use offramp::scale_planner::v1::CheckRequest;
use offramp::{ClusterRef, ErrorReason, Failure};
use offramp_clusters::list_management;
use offramp_disruption::selector;
use offramp_kinds::Decoded;
use offramp_kinds::capi::Cluster;

use super::Args;
use crate::session::Session;
use crate::target::find::{self, Group};
use crate::target::{Kind, Target};

pub(super) async fn of(args: &Args, session: &Session) -> anyhow::Result<Vec<CheckRequest>> {
    let target = Target::optional(&args.target, Kind::Cluster, session)?;
    let mut clusters = Vec::new();
    for name in &args.cluster {
        clusters.push(session.cluster(name).await?);
    }
    if args.all_namespaces || args.selector.is_some() {
        clusters = select(args, session).await?;
    }
    clusters.sort_by_key(ClusterRef::to_string);
    clusters.dedup();
    match target {
        Some(_) if clusters.len() > 1 => Err(Failure::invalid(
            "a target is in one Cluster, so give --cluster at most once",
        )
        .into()),
        Some(target) => Ok(vec![of_target(target, clusters.pop(), session).await?]),
        None if clusters.is_empty() => Ok(vec![CheckRequest::default()]),
        None => Ok(clusters.into_iter().map(whole).collect()),
    }
}

fn whole(cluster: ClusterRef) -> CheckRequest {
    CheckRequest {
        cluster: Some(cluster),
        ..CheckRequest::default()
    }
}

/// A pipeline that looks at the wrong cluster or label must not pass, so finding none is an error.
async fn select(args: &Args, session: &Session) -> anyhow::Result<Vec<ClusterRef>> {
    let labels = args.selector.as_deref().unwrap_or_default();
    selector::parse(labels)
        .map_err(|problem| Failure::invalid(format!("the selector is invalid: {problem}")))?;
    let (client, namespace) = (session.client().await?, session.namespace().await?);
    let (api, place) = match args.all_namespaces {
        true => (
            Api::<Decoded<Cluster>>::all(client),
            "any namespace".to_owned(),
        ),
        false => (
            Api::namespaced(client, &namespace),
            format!("namespace {namespace}"),
        ),
    };
    let found = list_management(&api, labels)
        .await
        .map_err(|failure| match failure.reason {
            ErrorReason::MachineNotFound => {
                let remedy = format!(
                    "To check this cluster itself, leave out -A and -l. Or: {}",
                    failure.remedy
                );
                failure.with_remedy(remedy)
            }
            _ => failure,
        })?;
    let matching = args
        .selector
        .as_ref()
        .map(|it| format!(" that matches {it}"))
        .unwrap_or_default();
    anyhow::ensure!(
        !found.is_empty(),
        "there is no Cluster{matching} in {place}"
    );
    Ok(found.iter().map(|cluster| cluster.to_ref()).collect())
}

/// `given` is the value of `--cluster`.
async fn of_target(
    mut target: Target,
    given: Option<ClusterRef>,
    session: &Session,
) -> anyhow::Result<CheckRequest> {
    target.namespace = target
        .namespace
        .or(given.as_ref().map(|it| it.namespace.clone()));
    let name = target.name.clone();
    let on_nodes = |cluster, nodes| CheckRequest {
        cluster,
        nodes,
        ..CheckRequest::default()
    };
    let request = match target.kind {
        Kind::Cluster => whole(ClusterRef::new(
            target.namespace_or_current(session).await?,
            name,
        )),
        Kind::Node if given.is_some() => on_nodes(given.clone(), vec![name]),
        Kind::Node => on_nodes(cluster_of_node(&target, session).await?, vec![name]),
        Kind::Machine => {
            let machine = find::machine(&target, session).await?;
            on_nodes(Some(machine.cluster()), vec![find::node_of(&machine)?])
        }
        Kind::MachineDeployment => {
            // With --service and --cluster, the user needs no kubeconfig.
            let cluster = match given
                .clone()
                .filter(|it| target.namespace.as_ref() == Some(&it.namespace))
            {
                Some(cluster) => cluster,
                None => Group::find(&target, session).await?.cluster,
            };
            CheckRequest {
                machine_deployment: name,
                ..whole(cluster)
            }
        }
        Kind::ControlPlane => CheckRequest {
            control_plane: true,
            ..whole(Group::find(&target, session).await?.cluster)
        },
        Kind::MachineSet | Kind::MachinePool => {
            let group = Group::find(&target, session).await?;
            on_nodes(Some(group.cluster.clone()), nodes_of(group, session).await?)
        }
        Kind::NodeMaintenance => {
            let failure = Failure::invalid("check does not take a NodeMaintenance");
            return Err(failure
                .with_remedy("Use maintain --dry-run with its Nodes.")
                .into());
        }
    };
    match given {
        Some(given) if request.cluster.as_ref() != Some(&given) => Err(Failure::invalid(format!(
            "{} {} is not of Cluster {given}",
            target.kind, target.name
        ))
        .into()),
        _ => Ok(request),
    }
}

/// None is the kubeconfig's own cluster, which need not have Cluster API.
async fn cluster_of_node(target: &Target, session: &Session) -> anyhow::Result<Option<ClusterRef>> {
    use ErrorReason::{MachineNotFound, MissingPermission};
    let has_no_machines = |it: &Failure| matches!(it.reason, MachineNotFound | MissingPermission);
    match find::machine_of_node(target, session).await {
        Err(error) if error.downcast_ref().is_some_and(has_no_machines) => Ok(None),
        found => Ok(found?.map(|machine| machine.cluster())),
    }
}

/// A group with no Node is an error, because the planner takes an empty list to mean every Node of the cluster.
async fn nodes_of(group: Group, session: &Session) -> anyhow::Result<Vec<String>> {
    let search = session
        .search(Some(&group.cluster.namespace), false)
        .await?;
    let machines = group.open_machines(&search).await?;
    let mut nodes = group.pool_nodes;
    nodes.extend(
        machines
            .objects()
            .iter()
            .filter_map(|it| it.node_name().map(str::to_owned)),
    );
    nodes.sort();
    nodes.dedup();
    anyhow::ensure!(
        !nodes.is_empty(),
        "{} {} has no Node",
        group.kind,
        group.name
    );
    Ok(nodes)
}
