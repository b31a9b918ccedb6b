//! Chooses which Machines a scale-down removes, and marks them so that Cluster API takes exactly those.
//!
//! The chosen Machines are the victims. A set is the MachineSet or MachineDeployment that is scaled down, and a mark is
//! Cluster API's `delete-machine` annotation. A plan is blind if it was made without the workload cluster.
//!
//! `plan` is a pure function of a `Snapshot`. `read` builds one, `refusals` says when not to act, and `apply` acts.
//! `check` says beforehand what a rollout or a drain would meet.

mod apply;
mod check;
pub mod grpc;
mod handshake;
mod machines;
mod plan;
mod read;
mod refusals;
mod snapshot;

use std::sync::Arc;

use jiff::Timestamp;
use offramp::scale_planner::v1::{
    ApplyScaleDownRequest, ApplyScaleDownResponse, CheckRequest, CheckResponse,
    PlanScaleDownRequest, PlanScaleDownResponse, ScaleDown, Strategy,
};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{SnapshotMemory, WorkloadClusters};
use offramp_runtime::{Stop, off_the_runtime};
pub use plan::plan;
pub use refusals::for_harm as refusal_for_harm;
pub use snapshot::Snapshot;

use crate::read::Target;

#[derive(Clone)]
pub struct Planner {
    workloads: Arc<WorkloadClusters>,
    memory: SnapshotMemory,
}

impl Planner {
    pub fn new(workloads: Arc<WorkloadClusters>, memory: SnapshotMemory) -> Self {
        Self { workloads, memory }
    }

    pub async fn check(&self, request: CheckRequest, stop: Stop) -> Result<CheckResponse, Failure> {
        let checking = Box::pin(check::check(self, request));
        stop.before(checking).await.ok_or_else(out_of_time)?
    }

    pub async fn plan(
        &self,
        request: PlanScaleDownRequest,
        stop: Stop,
    ) -> Result<PlanScaleDownResponse, Failure> {
        let scale_down = request.scale_down.unwrap_or_default();
        let (replicas, strategy) = replicas_and_strategy(&scale_down)?;
        if let Some(sent) = request.snapshot {
            let memory = self.memory.clone();
            let planned = off_the_runtime(move || {
                Ok(plan(
                    &Snapshot::decode(&sent, &memory)?,
                    replicas,
                    strategy,
                    Timestamp::now(),
                ))
            })
            .await?;
            return Ok(PlanScaleDownResponse {
                plan: Some(planned),
                refusal: String::new(),
            });
        }
        let planning = async {
            let state = Target::new(
                &self.workloads,
                scale_down.cluster.as_ref(),
                &scale_down.kind,
                &scale_down.name,
            )?
            .read()
            .await?;
            let refusal = refusals::find(&state, replicas, false)
                .map(|failure| format!("{} {}", failure.message, failure.remedy));
            let workload = read::workload_for_plan(&self.workloads, &self.memory, &state).await?;
            let current_plan = state.written_plan().map(|plan| plan.id);
            let snapshot = state.snapshot(workload, current_plan.as_deref());
            let planned =
                off_the_runtime(move || Ok(plan(&snapshot, replicas, strategy, Timestamp::now())))
                    .await?;
            Ok(PlanScaleDownResponse {
                plan: Some(planned),
                refusal: refusal.unwrap_or_default(),
            })
        };
        stop.before(Box::pin(planning))
            .await
            .ok_or_else(out_of_time)?
    }

    pub async fn apply(
        &self,
        request: ApplyScaleDownRequest,
        stop: Stop,
    ) -> Result<ApplyScaleDownResponse, Failure> {
        let unsettled = || {
            let message = "the call ended while the set kept changing or Cluster API lagged; it is safe to call again";
            Failure::new(ErrorReason::ApiError, message)
        };
        stop.before(Box::pin(apply::apply(self, request)))
            .await
            .ok_or_else(unsettled)?
    }
}

fn out_of_time() -> Failure {
    Failure::new(
        ErrorReason::ApiError,
        "the call ended before the cluster was read",
    )
}

fn replicas_and_strategy(scale_down: &ScaleDown) -> Result<(usize, Strategy), Failure> {
    let replicas = scale_down
        .replicas
        .ok_or_else(|| Failure::invalid("the replica count is missing"))?;
    let replicas = replicas
        .try_into()
        .map_err(|_| Failure::invalid(format!("the replica count {replicas} is negative")))?;
    Ok((
        replicas,
        Strategy::try_from(scale_down.strategy).map_err(|_| {
            Failure::invalid(format!("the strategy {} is unknown", scale_down.strategy))
        })?,
    ))
}
