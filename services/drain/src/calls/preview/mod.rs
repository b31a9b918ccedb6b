//! PreviewDrain: what a drain would do, worked out without changing anything.
//!
//! `nodes` uses the drain's own `decide` and `explain` on one observation, but judges every pod as if its turn had come.
//! `forecast` then adds what would show only once the drain is under way. A workload API that never answers gives a
//! blocker. One that stops answering halfway gives an error, so that half a preview cannot pass for a whole one.

mod budget_index;
mod dry_runs;
mod forecast;
mod many;
mod nodes;

use offramp::drain::v1::{PreviewDrainRequest, PreviewDrainResponse};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{Survey, api_timed_out};
use offramp_runtime::Stop;

pub(crate) use self::many::preview_many;
use self::nodes::Previewer;
use crate::request::{self, Management, Policy, Purpose, Subject, management_too_slow};

pub(crate) async fn preview(
    management: &Management,
    request: PreviewDrainRequest,
    stop: Stop,
) -> Result<PreviewDrainResponse, Failure> {
    let target = request::validate(request.target)?;
    let mut policy = Policy::new(request.options.unwrap_or_default())?;
    policy.surge.is_ruled_out = request.without_surge;
    let purpose = if request.target_from_machine {
        Purpose::FromMachine
    } else {
        Purpose::Preview
    };
    let prepared = stop
        .before(Subject::prepare(management, &target, purpose))
        .await
        .ok_or_else(management_too_slow)??;

    let client = prepared.workload.client.clone();
    let mut api_reached = false;
    let looking = async {
        // Start the watch of budgets now, so that on a slow link its first list overlaps the read of the Node.
        let _started = prepared.workload.view.budgets();
        let subject = prepared.find_node(management, &target).await?;
        api_reached = true;
        policy
            .surge
            .apply_subject(&subject, &target, request.target_from_machine);
        let workload = subject.workload.clone();
        let mut previewer = Previewer::new(workload.clone(), request.server_dry_run);
        previewer.is_for_deletion = target.machine.is_some();
        let looking = Box::pin(previewer.preview(vec![(subject, policy)]));
        if request.skip_forecast {
            return Ok((looking.await?, None));
        }
        // The forecast needs a read of the whole cluster. That gets half of the remaining time, so that a caller with
        // a short deadline and a large cluster still gets the preview itself.
        let surveying = tokio::time::timeout(
            stop.remaining() / 2,
            Box::pin(Survey::read(&workload.client, &management.snapshot_memory)),
        );
        let (previews, survey) = tokio::try_join!(looking, async { Ok(surveying.await) })?;
        Ok((
            previews,
            Some(survey.unwrap_or_else(|_| Err(api_timed_out()))),
        ))
    };
    let looked = stop.before(looking).await;
    let (mut previews, notes) = match looked.unwrap_or_else(|| Err(api_timed_out())) {
        Ok((previews, None)) => (forecast::ranked(previews), Vec::new()),
        Ok((previews, Some(survey))) => {
            let rehearse_on = request.server_dry_run.then_some(&client);
            forecast::finish(
                previews,
                survey,
                target.cluster.as_ref(),
                rehearse_on,
                0,
                &stop,
            )
            .await?
        }
        Err(failure) if failure.reason != ErrorReason::ApiUnreachable => return Err(failure),
        // Half a preview must not pass for a whole one.
        Err(failure) if api_reached => {
            return Err(Failure::new(ErrorReason::ApiError, failure.message));
        }
        Err(failure) => {
            return Ok(PreviewDrainResponse {
                blockers: vec![failure.to_blocker(request::node_ref(&target))],
                blocker_count: 1,
                node: target.node,
                ..PreviewDrainResponse::default()
            });
        }
    };
    Ok(PreviewDrainResponse {
        notes,
        ..previews.pop().unwrap_or_default()
    })
}
