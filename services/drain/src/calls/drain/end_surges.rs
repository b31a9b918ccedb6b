//! One call of EndSurges. It runs the drain's own loop, but only to evict the isolated pods or to return them to
//! their ReplicaSets.

use std::time::Duration;

use offramp::Failure;
use offramp::drain::v1::{DrainRequest, EndSurgesRequest, EndSurgesResponse};
use offramp_runtime::Stop;

use super::Run;
use crate::request::Management;

/// The caller has just cancelled its drain, which may be on another replica. Within this time that call ends, and
/// takes back any patch that would still isolate a pod.
pub(super) const TIME_FOR_LAST_WRITES: Duration = Duration::from_secs(1);

pub(crate) async fn end_surges(
    management: &Management,
    request: EndSurgesRequest,
    stop: Stop,
) -> Result<EndSurgesResponse, Failure> {
    let drain = DrainRequest {
        target: request.target,
        ..DrainRequest::default()
    };
    let mut run = Run::new(drain, None)?;
    run.policy.only_undoes_withdrawals = request.only_undo_withdrawals;
    run.policy.leave_remaining_pods = true;
    run.policy.only_ends_surges = true;
    let answer = run.run_until(management, stop).await?;
    Ok(EndSurgesResponse {
        surges: answer.surges,
        blockers: answer.blockers,
        blocker_count: answer.blocker_count,
    })
}
