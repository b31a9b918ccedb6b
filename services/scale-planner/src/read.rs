//! Reading a set, its Machines and its workload cluster.
//!
//! A plan made from a stale view would remove the wrong Machine, so the set and its Machines are always read from the
//! API server, never from a cache.

use std::collections::BTreeSet;
use std::sync::Arc;

use kube::api::Patch;
use kube::{Api, Client, Resource, ResourceExt};
use offramp::scale_planner::v1::{ScaleDown, Strategy};
use offramp::{ClusterRef, ErrorReason, Failure, ObjectRef, text};
use offramp_clusters::{
    SnapshotMemory, Survey, WorkloadClusters, list_management, request_management, with_timeout,
};
use offramp_kinds::api::Namespaced;
use offramp_kinds::capi::{
    CLUSTER_NAME_LABEL, Cluster, Machine, MachineDeployment, MachineSet, Pool, PoolKind,
};
use offramp_kinds::marks::{self, ScaleDownPlan};
use serde_json::Value;

use crate::candidate::Candidate;
use crate::input::{PlanInput, Workload};
use crate::machines::{self, DrainStyles};

/// The clusters that the planner can read, and the memory that it may fill with them.
#[derive(Clone)]
pub struct Planner {
    pub(crate) workloads: Arc<WorkloadClusters>,
    pub(crate) memory: SnapshotMemory,
}

/// The set that a request names, and the clients to read and write it with.
pub(crate) struct Target<'a> {
    planner: &'a Planner,
    cluster: ClusterRef,
    pub object: ObjectRef,
}

/// The set and its Cluster's Machines, as one `Target::read` found them.
pub(crate) struct State {
    pub object: ObjectRef,
    pub cluster: Cluster,
    /// The set that the request names.
    pub pool: Pool,
    /// The MachineSet itself, or a MachineDeployment's.
    pub sets: Vec<Pool>,
    /// The Machines that `sets` own.
    pub machines: Vec<Machine>,
    /// The Cluster's other Machines.
    pub others: Vec<Machine>,
}

impl Planner {
    pub fn new(workloads: Arc<WorkloadClusters>, memory: SnapshotMemory) -> Self {
        Self { workloads, memory }
    }

    pub(crate) async fn workload<'a>(
        &self,
        cluster: &Cluster,
        machines: impl Iterator<Item = &'a Machine>,
    ) -> Result<Workload, Failure> {
        let rules = list_management(&self.api(cluster), "").await?;
        let styles = DrainStyles::new(cluster, machines, &rules)?;
        let connection = self.workloads.workload(&cluster.to_ref()).await?;
        let survey = Survey::read(&connection.client, &self.memory).await?;
        Ok(Workload { survey, styles })
    }

    /// Reads the workload cluster. If that fails, a plan can still be made blind, and the inner error says why. If the
    /// planner is only too busy, the call fails with the outer error instead.
    pub(crate) async fn workload_for_plan(
        &self,
        state: &State,
    ) -> Result<Result<Arc<Workload>, String>, Failure> {
        match self.workload(&state.cluster, state.all_machines()).await {
            Err(failure) if failure.reason == ErrorReason::Overloaded => Err(failure),
            read => Ok(read.map(Arc::new).map_err(|failure| failure.message)),
        }
    }

    /// The objects of one kind that carry the Cluster's label.
    pub(crate) async fn list<K: Namespaced>(&self, cluster: &Cluster) -> Result<Vec<K>, Failure> {
        let label = format!("{CLUSTER_NAME_LABEL}={}", cluster.name_any());
        list_management(&self.api(cluster), &label).await
    }

    fn api<K: Namespaced>(&self, cluster: &Cluster) -> Api<K> {
        Api::namespaced(
            self.workloads.management().clone(),
            &cluster.to_ref().namespace,
        )
    }

    pub(crate) fn target_of(&self, request: &ScaleDown) -> Result<Target<'_>, Failure> {
        self.target(request.cluster.as_ref(), &request.kind, &request.name)
    }

    pub(crate) fn target(
        &self,
        cluster: Option<&ClusterRef>,
        kind: &str,
        name: &str,
    ) -> Result<Target<'_>, Failure> {
        let refused = |what: &str, remedy| {
            Err(Failure::new(ErrorReason::ScaleDownRefused, what).with_remedy(remedy))
        };
        let kind = match kind.to_lowercase().as_str() {
            "machineset" | "ms" => "MachineSet",
            "machinedeployment" | "md" => "MachineDeployment",
            pool if pool.ends_with("machinepool") || pool == "mp" => {
                return refused(
                    "MachinePools are out of scope: the cloud picks their victims, whatever is marked.",
                    "Use a MachineDeployment.",
                );
            }
            plane if plane.ends_with("controlplane") || plane == "kcp" => {
                return refused(
                    "A control plane picks its own victims, to keep its quorum.",
                    "Scale it directly.",
                );
            }
            _ => {
                return Err(Failure::invalid(format!(
                    "{kind:?} is neither MachineSet nor MachineDeployment"
                )));
            }
        };
        text::check_name("the set's name", name)?;
        let cluster = cluster
            .cloned()
            .ok_or_else(|| Failure::invalid("name the set's Cluster"))?;
        Ok(Target {
            planner: self,
            object: ObjectRef::new(kind, &cluster.namespace, name),
            cluster,
        })
    }
}

impl Target<'_> {
    pub(crate) fn client(&self) -> Client {
        self.planner.workloads.management().clone()
    }

    pub(crate) fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client(), &self.cluster.namespace)
    }

    /// The set is read before its Machines. If it changes at any time after that, a write under the resourceVersion
    /// that was read here conflicts.
    pub(crate) async fn read(&self) -> Result<State, Failure> {
        let cluster = self.planner.workloads.cluster(&self.cluster).await?;
        let (pool, sets) = if self.object.kind == "MachineSet" {
            let pool = self.pool::<MachineSet>().await?;
            (pool.clone(), vec![pool])
        } else {
            let pool = self.pool::<MachineDeployment>().await?;
            let sets = self.planner.list::<MachineSet>(&cluster).await?;
            let owned = sets
                .into_iter()
                .filter(|set| is_owned(set, &[&pool]))
                .map(|set| set.0)
                .collect();
            (pool, owned)
        };
        let owners: Vec<_> = sets.iter().collect();
        let all = self.planner.list::<Machine>(&cluster).await?;
        let (machines, others) = all.into_iter().partition(|it| is_owned(it, &owners));
        Ok(State {
            object: self.object.clone(),
            cluster,
            pool,
            sets,
            machines,
            others,
        })
    }

    async fn pool<K: PoolKind>(&self) -> Result<Pool, Failure> {
        let ObjectRef { kind, name, .. } = &self.object;
        let doing = format!("reading {}", self.object);
        let found = request_management(&doing, self.api::<K>().get_opt(name)).await?;
        let message = format!("Cluster {} has no {kind} {name}", self.cluster);
        found
            .map(|pool| Pool::clone(&pool))
            .filter(|pool| pool.spec.cluster_name == self.cluster.name)
            .ok_or_else(|| Failure::new(ErrorReason::SetNotFound, message))
    }

    pub(crate) async fn patch_pool(&self, patch: Value) -> kube::Result<()> {
        let name = &self.object.name;
        let params = marks::patch_params();
        let patch = Patch::Merge(patch);
        match self.object.kind.as_str() {
            "MachineSet" => with_timeout(self.api::<MachineSet>().patch(name, &params, &patch))
                .await
                .map(drop),
            _ => with_timeout(self.api::<MachineDeployment>().patch(name, &params, &patch))
                .await
                .map(drop),
        }
    }
}

pub(crate) fn is_owned(object: &impl Resource, owners: &[&Pool]) -> bool {
    object.owner_references().iter().any(|owner| {
        owners
            .iter()
            .any(|pool| pool.metadata.uid.as_ref() == Some(&owner.uid))
    })
}

impl State {
    pub(crate) fn written_plan(&self) -> Option<ScaleDownPlan> {
        ScaleDownPlan::of(&self.pool)
    }

    /// The set's own `spec.deletion.order`.
    pub(crate) fn own_strategy(&self) -> Strategy {
        match self.pool.spec.deletion.order.as_str() {
            "Oldest" => Strategy::Oldest,
            "Newest" => Strategy::Newest,
            _ => Strategy::Random,
        }
    }

    pub(crate) fn all_machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().chain(&self.others)
    }

    /// The Nodes of the Cluster's other Machines that are neither marked nor deleting.
    pub(crate) fn staying_elsewhere(&self) -> BTreeSet<&str> {
        let staying = self
            .others
            .iter()
            .filter(|machine| !machines::is_leaving(machine));
        staying.filter_map(Machine::node_name).collect()
    }

    /// Only the marks of `current_plan` count. Any other marks of offramp's are stale, and are ignored.
    pub(crate) fn input(
        &self,
        workload: Result<Arc<Workload>, String>,
        current_plan: Option<ScaleDownPlan>,
    ) -> PlanInput {
        // The workload cluster may have been read before this state, and show the Node of a Machine that has gone
        // since. No pod can move to such a Node, so it is treated as leaving.
        let present: BTreeSet<_> = self.all_machines().filter_map(Machine::node_name).collect();
        let earlier = workload.iter().flat_map(|workload| workload.styles.nodes());
        let gone = earlier.filter(|node| !present.contains(node));
        let mut leaving_elsewhere = machines::leaving_nodes(&self.others);
        leaving_elsewhere.extend(gone.map(str::to_owned));
        let id = current_plan.map(|plan| plan.id);
        let candidate = |machine| Candidate::new(machine, id.as_deref());
        PlanInput {
            candidates: self.machines.iter().map(candidate).collect(),
            own_strategy: self.own_strategy(),
            leaving_elsewhere,
            workload,
        }
    }
}
