//! Reading a set, its Machines and its workload cluster. Never from a cache: a stale view takes the wrong Machine.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ListParams, Patch};
use kube::{Api, Client, Resource, ResourceExt};
use offramp::scale_planner::v1::{ScaleDown, Strategy};
use offramp::{ClusterRef, ErrorReason, Failure, ObjectRef, text};
use offramp_clusters::{Workloads, ask, ask_management, with_timeout};
use offramp_disruption::{Labels, class::Surroundings, rules::Rules};
use offramp_kinds::api::{Namespaced, Readable, list_in_pages};
use offramp_kinds::capi::{
    CLUSTER_NAME_LABEL, Cluster, Machine, MachineDeployment, MachineSet, Pool, PoolKind,
};
use offramp_kinds::marks::{self, ScaleDownPlan};
use serde_json::Value;

use crate::snapshot::{Snapshot, Workload};

/// A stalled cluster must leave time to fall back.
const WORKLOAD_PATIENCE: Duration = Duration::from_secs(40);

pub(crate) struct Target<'a> {
    workloads: &'a Workloads,
    cluster: ClusterRef,
    pub object: ObjectRef,
}

pub(crate) struct State {
    pub object: ObjectRef,
    pub cluster: Cluster,
    pub pool: Pool,
    /// The MachineSet itself, or a MachineDeployment's.
    pub sets: Vec<Pool>,
    pub machines: Vec<Machine>,
}

impl<'a> Target<'a> {
    pub(crate) fn new(workloads: &'a Workloads, wish: &ScaleDown) -> Result<Self, Failure> {
        let refused = |what: &str, remedy| {
            Err(Failure::new(ErrorReason::ScaleDownRefused, what).with_remedy(remedy))
        };
        let kind = match wish.kind.to_lowercase().as_str() {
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
                    "{:?} is neither MachineSet nor MachineDeployment",
                    wish.kind
                )));
            }
        };
        text::check_name("the set's name", &wish.name)?;
        let cluster = wish
            .cluster
            .clone()
            .ok_or_else(|| Failure::invalid("name the set's Cluster"))?;
        Ok(Self {
            workloads,
            object: ObjectRef::new(kind, &cluster.namespace, &wish.name),
            cluster,
        })
    }

    pub(crate) fn client(&self) -> Client {
        self.workloads.management().clone()
    }

    pub(crate) fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client(), &self.cluster.namespace)
    }

    /// The set comes first: whatever changes after it was read makes a write to it conflict.
    pub(crate) async fn read(&self) -> Result<State, Failure> {
        let cluster = self.workloads.cluster(&self.cluster).await?;
        let of_cluster =
            ListParams::default().labels(&format!("{CLUSTER_NAME_LABEL}={}", self.cluster.name));
        let (pool, sets) = if self.object.kind == "MachineSet" {
            let pool = self.pool::<MachineSet>().await?;
            (pool.clone(), vec![pool])
        } else {
            let pool = self.pool::<MachineDeployment>().await?;
            let sets = ask_management(
                "listing MachineSets",
                self.api::<MachineSet>().list(&of_cluster),
            )
            .await?;
            let owned = sets
                .into_iter()
                .filter(|set| is_owned(set, &[&pool]))
                .map(|set| set.0)
                .collect();
            (pool, owned)
        };
        let mut machines =
            ask_management("listing Machines", self.api::<Machine>().list(&of_cluster))
                .await?
                .items;
        machines.retain(|machine| is_owned(machine, &sets.iter().collect::<Vec<_>>()));
        Ok(State {
            object: self.object.clone(),
            cluster,
            pool,
            sets,
            machines,
        })
    }

    async fn pool<K: PoolKind>(&self) -> Result<Pool, Failure> {
        let found = ask_management(
            &format!("reading {}", self.object),
            self.api::<K>().get_opt(&self.object.name),
        )
        .await?;
        let missing = || {
            Failure::new(
                ErrorReason::SetNotFound,
                format!(
                    "Cluster {} has no {} {}",
                    self.cluster, self.object.kind, self.object.name
                ),
            )
        };
        found
            .map(|pool| Pool::clone(&pool))
            .filter(|pool| pool.spec.cluster_name == self.cluster.name)
            .ok_or_else(missing)
    }

    pub(crate) async fn patch_pool(&self, patch: Value) -> kube::Result<()> {
        let (name, params, patch) = (
            &self.object.name,
            marks::patch_params(),
            Patch::Merge(patch),
        );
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

fn is_owned(object: &impl Resource, owners: &[&Pool]) -> bool {
    object.owner_references().iter().any(|owner| {
        owners
            .iter()
            .any(|pool| pool.metadata.uid.as_ref() == Some(&owner.uid))
    })
}

impl State {
    pub(crate) fn written_plan(&self) -> Option<ScaleDownPlan> {
        serde_json::from_str(self.pool.annotation(marks::SCALE_DOWN_PLAN)?).ok()
    }

    pub(crate) fn snapshot(&self, workload: Result<Arc<Workload>, String>) -> Snapshot {
        let own_strategy = match self.pool.spec.deletion.order.as_str() {
            "Oldest" => Strategy::Oldest,
            "Newest" => Strategy::Newest,
            _ => Strategy::Random,
        };
        Snapshot {
            machines: self.machines.clone(),
            own_strategy,
            current_plan: self.written_plan().map(|plan| plan.id),
            workload,
        }
    }
}

pub(crate) async fn workload(
    workloads: &Workloads,
    state: &State,
) -> Result<Arc<Workload>, String> {
    let reading = async {
        let client = workloads
            .workload(&state.cluster.to_ref())
            .await?
            .client
            .clone();
        let (nodes, pods, budgets, volumes) =
            tokio::try_join!(list(&client), list(&client), list(&client), list(&client))?;
        Ok::<_, Failure>(Workload {
            nodes,
            pods,
            budgets,
            volumes,
            surroundings: surroundings(workloads, &client, state).await?,
        })
    };
    let read = tokio::time::timeout(WORKLOAD_PATIENCE, reading)
        .await
        .unwrap_or_else(|_| Err(offramp_clusters::silence()));
    read.map(Arc::new).map_err(|failure| failure.message)
}

/// A set's Machines share their template's labels, so one of them stands for all.
async fn surroundings(
    workloads: &Workloads,
    client: &Client,
    state: &State,
) -> Result<Surroundings, Failure> {
    let rules = Api::namespaced(workloads.management().clone(), &state.object.namespace);
    let rules = ask_management(
        "listing MachineDrainRules",
        rules.list(&ListParams::default()),
    )
    .await?
    .items;
    let unlabelled = Labels::new();
    let rules = Rules::for_machine(
        &rules,
        state.machines.first().map_or(&unlabelled, Machine::labels),
        state.cluster.labels(),
    )?;
    let namespaces = if rules.need_namespace_labels() {
        list::<Namespace>(client).await?
    } else {
        Vec::new()
    };
    let namespace_labels = namespaces
        .into_iter()
        .map(|it| (it.name_any(), it.metadata.labels.unwrap_or_default()))
        .collect();
    Ok(Surroundings {
        rules,
        namespace_labels,
        ..Surroundings::default()
    })
}

async fn list<K: Readable>(client: &Client) -> Result<Vec<K>, Failure> {
    let (api, doing) = (
        &Api::<K>::all(client.clone()),
        &format!("listing {}", K::plural(&())),
    );
    let trim = |mut object: K| {
        object.meta_mut().managed_fields = None;
        Some(object)
    };
    list_in_pages(
        |page| async move { ask(doing, api.list(&page)).await },
        trim,
    )
    .await
}
