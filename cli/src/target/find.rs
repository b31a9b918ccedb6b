//! Finding what a target names. Unlike `why`, these look only in the namespace that is named or current, because most of
//! their callers go on to change something.

use kube::Api;
use offramp::{ClusterRef, ErrorReason, Failure, text};
use offramp_clusters::{absent_is_none, request};
use offramp_kinds::api::Namespaced;
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment, MachinePool, MachineSet};
use offramp_kinds::{owner_name, reference};

use super::{Kind, Target};
use crate::drain::{self, preview_of_machine};
use crate::session::Session;
use crate::source::{Search, Source};

/// The Cluster that a command is given, as its target or with `--cluster`.
pub(crate) async fn cluster(
    words: &[String],
    flag: Option<&str>,
    session: &Session,
) -> anyhow::Result<Option<ClusterRef>> {
    let Some(target) = Target::optional(words, Kind::Cluster, session)? else {
        return session.optional_cluster(flag).await;
    };
    let target = target.only(&[Kind::Cluster])?;
    Ok(Some(ClusterRef::new(
        target.namespace_or_current(session).await?,
        target.name,
    )))
}

pub(crate) async fn object<K: Namespaced>(target: &Target, session: &Session) -> anyhow::Result<K> {
    let (kind, namespace, name) = (
        K::kind(&()),
        target.namespace_or_current(session).await?,
        &target.name,
    );
    let api = Api::<K>::namespaced(session.client().await?, &namespace);
    let found = request(
        &format!("reading the {kind}"),
        absent_is_none(api.get(name)),
    )
    .await?;
    let reason = match target.kind {
        Kind::Machine => ErrorReason::MachineNotFound,
        _ => ErrorReason::SetNotFound,
    };
    Ok(found
        .ok_or_else(|| Failure::new(reason, format!("{kind} {namespace}/{name} does not exist")))?)
}

/// The Machine that is named, or that has the Node that is named.
pub(crate) async fn machine(target: &Target, session: &Session) -> anyhow::Result<Machine> {
    let everywhere = session.search(None, false).await?;
    let (search, error) = match target.kind {
        Kind::Node => match machine_of_node(target, session).await? {
            Some(machine) => return Ok(machine),
            None => {
                let namespace = target.namespace_or_current(session).await?;
                let message = format!(
                    "no Machine in namespace {namespace} has the Node {}",
                    target.name
                );
                (
                    everywhere,
                    Failure::new(ErrorReason::MachineNotFound, message),
                )
            }
        },
        _ => match object(target, session).await {
            Ok(machine) => return Ok(machine),
            Err(error) => (everywhere.named(&target.name), error.downcast::<Failure>()?),
        },
    };
    let node = (target.kind == Kind::Node).then(|| target.name.clone());
    let elsewhere =
        search.open(move |it: &Machine| node.is_none() || it.node_name() == node.as_deref());
    let namespaces = Vec::from_iter(elsewhere.await.unwrap_or_default().namespaces());
    if namespaces.is_empty() || error.reason != ErrorReason::MachineNotFound {
        return Err(error.into());
    }
    let namespaces = text::capped_list(&namespaces, 5);
    Err(error
        .with_remedy(format!(
            "There is one of that name in {namespaces}. Use -n."
        ))
        .into())
}

/// Nodes of different clusters can have the same name, so several Machines are an error.
pub(crate) async fn machine_of_node(
    target: &Target,
    session: &Session,
) -> anyhow::Result<Option<Machine>> {
    let namespace = target.namespace_or_current(session).await?;
    let (search, node) = (
        session.search(Some(&namespace), false).await?,
        target.name.clone(),
    );
    let machines = search
        .open_required(move |it: &Machine| it.node_name() == Some(&node))
        .await?;
    match &machines.objects()[..] {
        [] => Ok(None),
        [only] => Ok(Some(only.object.clone())),
        several => {
            let names = text::capped_list(
                &Vec::from_iter(several.iter().map(|it| reference(&**it))),
                10,
            );
            let message = format!(
                "several Machines have a Node {}: {names}. Name one of them",
                target.name
            );
            Err(Failure::invalid(message).into())
        }
    }
}

/// The Cluster and the names of the Nodes that are meant. A Machine brings its own Cluster, and stands for its Node only
/// if drain finds that Node to have the Machine's providerID.
pub(crate) async fn nodes(
    targets: &[Target],
    flag: Option<&str>,
    session: &Session,
) -> anyhow::Result<(Option<ClusterRef>, Vec<String>)> {
    let given = session.optional_cluster(flag).await?;
    let (mut clusters, mut names) = (Vec::from_iter(given.clone().map(Some)), Vec::new());
    for target in targets {
        if target.kind == Kind::Node {
            clusters.push(given.clone());
            names.push(target.name.clone());
            continue;
        }
        let namespace = target
            .namespace
            .clone()
            .or(given.as_ref().map(|it| it.namespace.clone()));
        let machine = machine(
            &Target {
                namespace,
                ..target.clone()
            },
            session,
        )
        .await?;
        names.push(node_of(&machine)?);
        drain::preview(
            &session.drain_clients().await?.work,
            preview_of_machine(&machine),
        )
        .await?;
        clusters.push(Some(machine.cluster()));
    }
    clusters.dedup();
    if clusters.len() > 1 {
        let failure =
            Failure::invalid("the Nodes, the Machines and --cluster must all be of one cluster");
        return Err(failure
            .with_remedy("A Node with no --cluster is in the kubeconfig's own.")
            .into());
    }
    Ok((clusters.pop().flatten(), names))
}

pub(crate) fn node_of(machine: &Machine) -> Result<String, Failure> {
    let missing = || {
        Failure::new(
            ErrorReason::NodeNotFound,
            format!("{} has no Node", reference(machine)),
        )
    };
    machine.node_name().map(str::to_owned).ok_or_else(missing)
}

/// A MachineDeployment, a MachineSet, a MachinePool or a control plane.
#[derive(Clone)]
pub(crate) struct Group {
    pub kind: Kind,
    pub name: String,
    pub cluster: ClusterRef,
    /// A MachinePool's own list. It may have Nodes and no Machines.
    pub pool_nodes: Vec<String>,
}

impl Group {
    pub(crate) async fn find(target: &Target, session: &Session) -> anyhow::Result<Self> {
        let namespace = target.namespace_or_current(session).await?;
        let mut pool_nodes = Vec::new();
        let cluster = match target.kind {
            Kind::MachineDeployment => object::<MachineDeployment>(target, session)
                .await?
                .cluster(),
            Kind::MachineSet => object::<MachineSet>(target, session).await?.cluster(),
            Kind::MachinePool => {
                let pool = object::<MachinePool>(target, session).await?;
                pool_nodes.extend(pool.status.node_refs.into_iter().map(|it| it.name));
                ClusterRef::new(namespace, pool.spec.cluster_name)
            }
            _ => {
                let clusters = clusters_of_control_plane(
                    &session.search(Some(&namespace), false).await?,
                    &target.name,
                )
                .await?;
                let message = format!(
                    "no Cluster in namespace {namespace} has a control plane {}",
                    target.name
                );
                clusters
                    .into_iter()
                    .next()
                    .ok_or(Failure::new(ErrorReason::SetNotFound, message))?
            }
        };
        Ok(Self {
            kind: target.kind,
            name: target.name.clone(),
            cluster,
            pool_nodes,
        })
    }

    pub(crate) async fn open_machines(&self, search: &Search) -> Result<Source<Machine>, Failure> {
        let group = self.clone();
        search.open_required(move |it| group.has(it)).await
    }

    fn has(&self, machine: &Machine) -> bool {
        machine.cluster() == self.cluster
            && match self.kind {
                Kind::ControlPlane => machine.is_control_plane(),
                Kind::MachineDeployment => machine.deployment() == Some(&self.name),
                kind => owner_name(&machine.metadata, &kind.to_string()) == Some(&self.name),
            }
    }
}

/// A control plane is found through its Cluster, so no right to the provider's kind is needed. The Cluster's own name
/// will do too, and those that match only so come last.
pub(crate) async fn clusters_of_control_plane(
    search: &Search,
    name: &str,
) -> Result<Vec<ClusterRef>, Failure> {
    let clusters = search.open_required(|_: &Cluster| true).await?;
    let by_reference = clusters.matching(|it| {
        it.spec
            .control_plane_ref
            .as_ref()
            .is_some_and(|it| it.name == name)
    });
    let by_own_name = clusters.matching(|it| it.metadata.name.as_deref() == Some(name));
    Ok(by_reference
        .iter()
        .chain(&by_own_name)
        .map(|it| it.to_ref())
        .collect())
}
