//! From a request's target to a Node that is proven to be it, with its Cluster, Machine and rules.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams};
use offramp::drain::v1::DrainTarget;
use offramp::{ErrorReason, Failure, MachineRef, ObjectRef, text};
use offramp_clusters::{Target, Workload, Workloads, ask_management, find_node};
use offramp_disruption::{Labels, rules::Rules};
use offramp_kinds::capi::{Cluster, MACHINE_ANNOTATION, Machine, MachineDrainRule};
use offramp_kinds::node::NodeExt;

pub(crate) struct Subject {
    pub workload: Arc<Workload>,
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
    ObjectRef::named(
        "Node",
        if target.node.is_empty() {
            &target.provider_id
        } else {
            &target.node
        },
    )
}

pub(crate) fn node_not_found(node: &ObjectRef) -> Failure {
    Failure::new(ErrorReason::NodeNotFound, format!("{node} does not exist"))
}

impl Subject {
    /// Reads the management cluster first, so that its errors are never hidden by a silent workload API.
    pub(crate) async fn prepare(
        workloads: &Workloads,
        target: &DrainTarget,
    ) -> Result<Prepared, Failure> {
        let Target { cluster, workload } = workloads.resolve(target.cluster.as_ref()).await?;
        let (mut machine, mut rules) = (None, Vec::new());
        if let Some(cluster) = &cluster {
            let in_namespace =
                Api::namespaced(workloads.management().clone(), &cluster.to_ref().namespace);
            rules = ask_management(
                "listing MachineDrainRules",
                in_namespace.list(&ListParams::default()),
            )
            .await?
            .items;
            if let Some(wanted) = &target.machine {
                machine = Some(named_machine(workloads, cluster, wanted).await?);
            }
        }
        Ok(Prepared {
            workload,
            cluster,
            machine,
            rules,
        })
    }
}

pub(crate) struct Prepared {
    workload: Arc<Workload>,
    cluster: Option<Cluster>,
    machine: Option<Machine>,
    rules: Vec<MachineDrainRule>,
}

impl Prepared {
    pub(crate) async fn find_node(
        self,
        workloads: &Workloads,
        target: &DrainTarget,
    ) -> Result<Subject, Failure> {
        let Self {
            workload,
            cluster,
            mut machine,
            rules,
        } = self;
        let node = find_node(&workload.client, &target.node, &target.provider_id).await?;
        let node = node.ok_or_else(|| node_not_found(&node_ref(target)))?;

        if let Some(machine) = machine
            .as_ref()
            .filter(|machine| contradicts(machine, &node))
        {
            let message = format!(
                "Node {} is not the Node of Machine {}",
                node.name_any(),
                machine.name_any()
            );
            return Err(
                Failure::new(ErrorReason::TargetMismatch, message).with_remedy(
                    "Nothing was changed. Compare spec.providerID of the Node and its Machine.",
                ),
            );
        }
        let annotated = node
            .annotations()
            .get(MACHINE_ANNOTATION)
            .filter(|name| text::check_name("", name).is_ok());
        if let (None, Some(cluster), Some(name)) = (&machine, &cluster, annotated) {
            machine = read_machine(workloads, cluster, name)
                .await?
                .filter(|machine| !contradicts(machine, &node));
        }

        let unlabelled = Labels::new();
        let machine_labels = machine.as_ref().map_or(&unlabelled, Machine::labels);
        let rules = Rules::for_machine(
            &rules,
            machine_labels,
            cluster.as_ref().map_or(&unlabelled, Cluster::labels),
        )?;
        Ok(Subject {
            workload,
            node,
            cluster,
            machine,
            rules,
        })
    }
}

fn contradicts(machine: &Machine, node: &Node) -> bool {
    let other_instance =
        !machine.spec.provider_id.is_empty() && machine.spec.provider_id != node.provider_id();
    other_instance
        || machine
            .node_name()
            .is_some_and(|name| name != node.name_any())
}

async fn named_machine(
    workloads: &Workloads,
    cluster: &Cluster,
    wanted: &MachineRef,
) -> Result<Machine, Failure> {
    let machine = read_machine(workloads, cluster, &wanted.name).await?;
    machine
        .filter(|machine| wanted.uid.is_empty() || machine.uid().as_ref() == Some(&wanted.uid))
        .ok_or_else(|| {
            let which = if wanted.uid.is_empty() {
                String::new()
            } else {
                format!(" with the UID {}", wanted.uid)
            };
            Failure::new(
                ErrorReason::MachineNotFound,
                format!(
                    "Cluster {} has no Machine {}{which}",
                    cluster.to_ref(),
                    wanted.name
                ),
            )
        })
}

async fn read_machine(
    workloads: &Workloads,
    cluster: &Cluster,
    name: &str,
) -> Result<Option<Machine>, Failure> {
    let cluster = cluster.to_ref();
    let machines = Api::<Machine>::namespaced(workloads.management().clone(), &cluster.namespace);
    let machine =
        ask_management(&format!("reading Machine {name}"), machines.get_opt(name)).await?;
    Ok(machine.filter(|machine| machine.spec.cluster_name == cluster.name))
}
