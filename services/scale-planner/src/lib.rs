//! Chooses which Machines a scale-down removes, and marks them so that Cluster API takes exactly those.
//!
//! The chosen Machines are the victims. A set is the MachineSet or MachineDeployment that is scaled down, and a mark is
//! Cluster API's `delete-machine` annotation. A plan is blind if it was made without the workload cluster.
//!
//! `plan` is a pure function of a `PlanInput`. `read` builds one, `refusals` says when not to act, and `apply` acts.
//! `check` says beforehand what a rollout or a drain would meet.

mod apply;
mod candidate;
mod check;
pub mod grpc;
mod handshake;
mod input;
mod machines;
mod plan;
mod read;
mod refusals;

pub use input::PlanInput;
use jiff::Timestamp;
use offramp::scale_planner::v1::{PlanScaleDownRequest, PlanScaleDownResponse};
use offramp::{ErrorReason, Failure};
use offramp_runtime::{Stop, off_the_runtime};
pub use plan::plan;
pub use read::Planner;
pub use refusals::for_harm as refusal_for_harm;

impl Planner {
    async fn plan(
        &self,
        request: PlanScaleDownRequest,
        stop: Stop,
    ) -> Result<PlanScaleDownResponse, Failure> {
        let scale_down = request.scale_down.unwrap_or_default();
        let (replicas, strategy) = input::replicas_and_strategy(&scale_down)?;
        let answer = move |input, refusal| {
            let plan = Some(plan(&input, replicas, strategy, Timestamp::now()));
            Ok(PlanScaleDownResponse { plan, refusal })
        };
        if let Some(sent) = request.snapshot {
            let memory = self.memory.clone();
            let planning = move || answer(PlanInput::decode(&sent, &memory)?, String::new());
            return off_the_runtime(planning).await;
        }
        let planning = Box::pin(async {
            let state = self.target_of(&scale_down)?.read().await?;
            let refusal = refusals::find(&state, replicas, false)
                .map(|failure| format!("{} {}", failure.message, failure.remedy));
            let workload = self.workload_for_plan(&state).await?;
            let input = state.input(workload, state.written_plan());
            off_the_runtime(move || answer(input, refusal.unwrap_or_default())).await
        });
        stop.before(planning).await.ok_or_else(out_of_time)?
    }
}

fn out_of_time() -> Failure {
    Failure::new(
        ErrorReason::ApiError,
        "the call ended before the cluster had been read and judged",
    )
}
