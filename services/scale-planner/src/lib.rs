//! Chooses a scale-down's victims, and marks them so that Cluster API takes exactly those.
//!
//! `plan` is a pure function of a `Snapshot`. `read` builds one, `refusals` says when not to act, and `apply` acts.

mod apply;
pub mod grpc;
mod handshake;
mod plan;
mod read;
mod refusals;
mod snapshot;

use std::sync::Arc;

use jiff::Timestamp;
use offramp::scale_planner::v1::{
    ApplyScaleDownRequest, ApplyScaleDownResponse, PlanScaleDownRequest, PlanScaleDownResponse,
    ScaleDown, Strategy,
};
use offramp::{ErrorReason, Failure};
use offramp_clusters::Workloads;
use offramp_runtime::Stop;
pub use plan::plan;
pub use snapshot::Snapshot;

use crate::read::Target;

#[derive(Clone)]
pub struct Planner {
    workloads: Arc<Workloads>,
}

impl Planner {
    pub fn new(workloads: Arc<Workloads>) -> Self {
        Self { workloads }
    }

    pub async fn plan(
        &self,
        request: PlanScaleDownRequest,
        stop: Stop,
    ) -> Result<PlanScaleDownResponse, Failure> {
        let wish = request.scale_down.unwrap_or_default();
        let (replicas, strategy) = terms(&wish)?;
        if let Some(sent) = request.snapshot {
            let planned = off_the_runtime(move || {
                Ok(plan(
                    &Snapshot::decode(&sent)?,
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
            let state = Target::new(&self.workloads, &wish)?.read().await?;
            let refusal = refusals::find(&state, replicas, false)
                .map(|failure| format!("{} {}", failure.message, failure.remedy));
            let workload = read::workload(&self.workloads, &state).await;
            let snapshot = state.snapshot(workload);
            let planned =
                off_the_runtime(move || Ok(plan(&snapshot, replicas, strategy, Timestamp::now())))
                    .await?;
            Ok(PlanScaleDownResponse {
                plan: Some(planned),
                refusal: refusal.unwrap_or_default(),
            })
        };
        stop.before(planning).await.ok_or_else(|| {
            Failure::new(
                ErrorReason::ApiError,
                "the call ended before the cluster was read",
            )
        })?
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
        Ok(ApplyScaleDownResponse {
            plan: Some(
                stop.before(apply::apply(&self.workloads, request))
                    .await
                    .ok_or_else(unsettled)??,
            ),
        })
    }
}

fn terms(wish: &ScaleDown) -> Result<(usize, Strategy), Failure> {
    let replicas = wish
        .replicas
        .ok_or_else(|| Failure::invalid("the replica count is missing"))?;
    let replicas = replicas
        .try_into()
        .map_err(|_| Failure::invalid(format!("the replica count {replicas} is negative")))?;
    Ok((
        replicas,
        Strategy::try_from(wish.strategy)
            .map_err(|_| Failure::invalid(format!("the strategy {} is unknown", wish.strategy)))?,
    ))
}

/// A large cluster takes long enough to plan that it would hold up other calls.
async fn off_the_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Failure::new(ErrorReason::ApiError, error.to_string()))?
}
