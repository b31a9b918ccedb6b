//! Resolves a request's target to its [`Subject`]: the Node, with its Cluster, Machine and drain rules.
//!
//! If the Machine that the request names contradicts the Node, the call fails before anything is changed.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams};
use offramp::drain::v1::DrainTarget;
use offramp::{ClusterRef, ErrorReason, Failure, MachineRef, ObjectRef, text};
use offramp_clusters::{
    MANAGEMENT_READS_SHARED_FOR, RecentReads, SnapshotMemory, Target, WorkloadCluster,
    WorkloadClusters, find_node, request_management, target_mismatch,
};
use offramp_disruption::{Labels, rules::Rules};
use offramp_kinds::capi::{Cluster, MACHINE_ANNOTATION, Machine, MachineDrainRule};
use offramp_kinds::{marks, node::NodeExt};

/// The management cluster, and the reads of it that calls share.
pub struct Management {
    pub workloads: Arc<WorkloadClusters>,
    /// By namespace.
    rules: RecentReads<String, Arc<Vec<MachineDrainRule>>>,
    /// By Cluster and a Node's UID: whether its Machine is being deleted.
    pub(crate) deleting_machines: RecentReads<(Option<ClusterRef>, String), bool>,
    pub snapshot_memory: SnapshotMemory,
}

impl Management {
    pub fn new(workloads: Arc<WorkloadClusters>, snapshot_memory: SnapshotMemory) -> Arc<Self> {
        Arc::new(Self {
            workloads,
            snapshot_memory,
            rules: RecentReads::new(MANAGEMENT_READS_SHARED_FOR),
            deleting_machines: RecentReads::new(MANAGEMENT_READS_SHARED_FOR),
        })
    }

    async fn rules_in(
        &self,
        namespace: String,
        is_shared: bool,
    ) -> Result<Arc<Vec<MachineDrainRule>>, Failure> {
        let rules = Api::namespaced(self.workloads.management().clone(), &namespace);
        let read = async {
            let all = ListParams::default();
            let list = request_management("listing MachineDrainRules", rules.list(&all)).await?;
            Ok(Arc::new(list.items))
        };
        match is_shared {
            true => self.rules.get(namespace, read).await,
            false => read.await,
        }
    }
}

/// What a call is for, which decides how much it must read itself.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Preview,
    /// The caller has taken the target from the Machine, and rules that another call has just read will do.
    FromMachine,
    /// The caller has read the Machine and its Cluster, and has sent their settings.
    DrainWithSettings,
    Drain,
    /// It must work whatever has become of the Machine and the drain rules, so neither is read.
    EndSurges,
}

pub(crate) struct Subject {
    pub workload: Arc<WorkloadCluster>,
    pub node: Node,
    pub cluster: Option<Cluster>,
    pub machine: Option<Machine>,
    pub rules: Rules,
}

pub(crate) fn validate(target: Option<DrainTarget>) -> Result<DrainTarget, Failure> {
    let target = target.unwrap_or_default();
    if !target.node.is_empty() || target.provider_id.is_empty() {
        text::check_name("the Node's name", &target.node)?;
    }
    if let Some(machine) = &target.machine {
        text::check_name("the Machine's name", &machine.name)?;
        target.cluster.as_ref().ok_or_else(|| {
            Failure::invalid("a request that names a Machine must name its Cluster")
        })?;
    }
    Ok(target)
}

pub(crate) fn node_ref(target: &DrainTarget) -> ObjectRef {
    match target.node.as_str() {
        "" => ObjectRef::named("Node", &target.provider_id),
        name => ObjectRef::named("Node", name),
    }
}

pub(crate) fn node_not_found(node: &ObjectRef) -> Failure {
    Failure::new(ErrorReason::NodeNotFound, format!("{node} does not exist"))
}

pub(crate) fn management_too_slow() -> Failure {
    Failure::new(
        ErrorReason::ApiError,
        "the call ended before the management API answered",
    )
}

/// Reads a duration from a Cluster's annotation. A value that cannot be understood must not hold the Machine, so it
/// counts as unset.
pub(crate) fn duration_setting(cluster: &Cluster, annotation: &str) -> Option<Duration> {
    marks::duration(cluster, annotation).unwrap_or_else(|invalid| {
        tracing::warn!(problem = invalid.message, "a setting is ignored");
        None
    })
}

impl Subject {
    /// Whether the Node's Machine is being deleted.
    pub(crate) fn is_leaving(&self) -> bool {
        self.machine
            .as_ref()
            .is_some_and(offramp_kinds::is_deleting)
    }

    /// How long load balancers get to drop a Node whose Machine is deleted. None without a Cluster.
    pub(crate) fn load_balancer_wait(&self) -> Option<Duration> {
        Some(
            duration_setting(self.cluster.as_ref()?, marks::LOAD_BALANCER_WAIT).unwrap_or_default(),
        )
    }

    /// Reads the management cluster first, so that its errors are never hidden by a silent workload API.
    ///
    /// Calls about Machines come in bulk, so they share what they can. But no pod is evicted under rules that
    /// were read before its call began.
    pub(crate) async fn prepare(
        management: &Management,
        target: &DrainTarget,
        purpose: Purpose,
    ) -> Result<Prepared, Failure> {
        let is_shared = target.machine.is_some() && purpose != Purpose::Drain;
        let (workloads, name) = (&management.workloads, target.cluster.as_ref());
        let Target { cluster, workload } = match is_shared {
            true => workloads.resolve_shared(name).await?,
            false => Box::pin(workloads.resolve(name)).await?,
        };
        let mut machine = None;
        let mut rules = Arc::new(Vec::new());
        let reads_machine = purpose != Purpose::EndSurges;
        if let Some(cluster) = cluster.as_ref().filter(|_| reads_machine) {
            let shares_rules = is_shared && purpose != Purpose::DrainWithSettings;
            let namespace = cluster.to_ref().namespace;
            rules = management.rules_in(namespace, shares_rules).await?;
            let is_from_machine =
                matches!(purpose, Purpose::FromMachine | Purpose::DrainWithSettings);
            // A target that was taken from the Machine need not be checked against it, if it has a providerID. The
            // Machine is then read only for its labels, which select the rules.
            let needs_machine =
                !is_from_machine || target.provider_id.is_empty() || !rules.is_empty();
            if let Some(wanted) = target.machine.as_ref().filter(|_| needs_machine) {
                machine = Some(named_machine(management, cluster, wanted).await?);
            }
        }
        Ok(Prepared {
            workload,
            cluster,
            machine,
            rules,
            reads_machine,
        })
    }
}

/// What the management cluster says about a target. It becomes a [`Subject`] once the Node is known.
#[derive(Clone)]
pub(crate) struct Prepared {
    pub workload: Arc<WorkloadCluster>,
    cluster: Option<Cluster>,
    machine: Option<Machine>,
    rules: Arc<Vec<MachineDrainRule>>,
    reads_machine: bool,
}

impl Prepared {
    pub(crate) async fn find_node(
        self,
        management: &Management,
        target: &DrainTarget,
    ) -> Result<Subject, Failure> {
        let node = find_node(&self.workload.client, &target.node, &target.provider_id).await?;
        let node = node.ok_or_else(|| node_not_found(&node_ref(target)))?;
        self.with_node(management, target, node).await
    }

    pub(crate) async fn with_node(
        self,
        management: &Management,
        target: &DrainTarget,
        node: Node,
    ) -> Result<Subject, Failure> {
        let (cluster, mut machine) = (self.cluster, self.machine);
        if let Some(machine) = machine.as_ref().filter(|it| contradicts(it, &node)) {
            let (node, machine) = (node.name_any(), machine.name_any());
            return Err(target_mismatch(format!(
                "Node {node} is not the Node of Machine {machine}"
            )));
        }
        if let (None, Some(cluster), true) = (&target.machine, &cluster, self.reads_machine) {
            machine = machine_of_node(management, cluster, &node).await?;
        }

        let unlabelled = Labels::new();
        let machine_labels = machine.as_ref().map_or(&unlabelled, Machine::labels);
        let rules = Rules::for_machine(
            &self.rules,
            machine_labels,
            cluster.as_ref().map_or(&unlabelled, Cluster::labels),
        )?;
        Ok(Subject {
            workload: self.workload,
            node,
            cluster,
            machine,
            rules,
        })
    }
}

/// The Machine that the Node's annotation names, unless that has another Node.
pub(crate) async fn machine_of_node(
    management: &Management,
    cluster: &Cluster,
    node: &Node,
) -> Result<Option<Machine>, Failure> {
    let annotated = node.annotations().get(MACHINE_ANNOTATION);
    let Some(name) = annotated.filter(|name| text::check_name("", name).is_ok()) else {
        return Ok(None);
    };
    Ok(read_machine(management, cluster, name)
        .await?
        .filter(|machine| !contradicts(machine, node)))
}

fn contradicts(machine: &Machine, node: &Node) -> bool {
    let id = &machine.spec.provider_id;
    let is_other_node = |name: &str| name != node.name_any();
    (!id.is_empty() && id != node.provider_id()) || machine.node_name().is_some_and(is_other_node)
}

async fn named_machine(
    management: &Management,
    cluster: &Cluster,
    MachineRef { name, uid }: &MachineRef,
) -> Result<Machine, Failure> {
    let machine = read_machine(management, cluster, name).await?;
    let is_wanted = |it: &Machine| uid.is_empty() || it.uid().as_ref() == Some(uid);
    machine.filter(is_wanted).ok_or_else(|| {
        let mut message = format!("Cluster {} has no Machine {name}", cluster.to_ref());
        if !uid.is_empty() {
            message = format!("{message} with the UID {uid}");
        }
        Failure::new(ErrorReason::MachineNotFound, message)
    })
}

async fn read_machine(
    management: &Management,
    cluster: &Cluster,
    name: &str,
) -> Result<Option<Machine>, Failure> {
    let cluster = cluster.to_ref();
    let client = management.workloads.management().clone();
    let machines = Api::<Machine>::namespaced(client, &cluster.namespace);
    let machine =
        request_management(&format!("reading Machine {name}"), machines.get_opt(name)).await?;
    Ok(machine.filter(|machine| machine.spec.cluster_name == cluster.name))
}
