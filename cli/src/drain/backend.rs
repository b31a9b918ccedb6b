//! The drain service, in this process or deployed.

use std::time::Duration;

use offramp::Failure;
use offramp::client::DrainClient;
use offramp::drain::v1::{
    DrainRequest, DrainResponse, DrainTarget, EndSurgesRequest, EndSurgesResponse,
    PreviewDrainRequest, PreviewDrainResponse, PreviewDrainsRequest, PreviewDrainsResponse,
};
use offramp_clusters::SnapshotMemory;
use offramp_drain::Drainer;
use offramp_runtime::{Progress, Stop};
use tokio_util::sync::CancellationToken;

use crate::session::Session;

/// A dry run on the server may wait for webhooks.
const PREVIEW_DEADLINE: Duration = Duration::from_secs(120);
/// Long, because the forecast in a dry run reads every pod of the cluster.
const DRY_RUN_DEADLINE: Duration = Duration::from_secs(290);
/// Long enough for a patch that waits for a webhook.
const END_SURGES_DEADLINE: Duration = Duration::from_secs(45);
const SHORTEST_REMOTE_CALL: Duration = Duration::from_secs(1);

pub(crate) enum Backend {
    Local(Drainer),
    Remote(DrainClient),
}

impl Backend {
    pub(crate) async fn new(session: &Session) -> anyhow::Result<Self> {
        Ok(match session.service().await? {
            Some(service) => Self::Remote(DrainClient::new(service)),
            None => Self::Local(Drainer::new(
                session.workloads().await?.clone(),
                SnapshotMemory::unlimited(),
            )),
        })
    }

    /// The service reports an unreachable API as a blocker. Here a person is waiting, so that becomes an error.
    pub(crate) async fn preview(
        &self,
        request: PreviewDrainRequest,
        session: &Session,
    ) -> Result<PreviewDrainResponse, Failure> {
        let preview = match self {
            Self::Local(drainer) => {
                drainer
                    .preview(request, session.stop_after(PREVIEW_DEADLINE))
                    .await?
            }
            Self::Remote(client) => client.preview_drain(request, PREVIEW_DEADLINE).await?,
        };
        match preview.blockers.first().filter(|_| !preview.api_reached) {
            Some(blocker) => Err(Failure::new(
                offramp::ErrorReason::ApiUnreachable,
                &blocker.message,
            )
            .with_remedy(&blocker.remedy)),
            None => Ok(preview),
        }
    }

    pub(super) async fn preview_many(
        &self,
        request: PreviewDrainsRequest,
        session: &Session,
    ) -> Result<PreviewDrainsResponse, Failure> {
        match self {
            Self::Local(drainer) => {
                drainer
                    .preview_many(request, session.stop_after(DRY_RUN_DEADLINE))
                    .await
            }
            Self::Remote(client) => client.preview_drains(request, DRY_RUN_DEADLINE).await,
        }
    }

    /// This is the clean-up after Ctrl-C, so it does not use the session's cancellation token. A second Ctrl-C ends
    /// the process.
    pub(super) async fn end_surges(
        &self,
        target: DrainTarget,
    ) -> Result<EndSurgesResponse, Failure> {
        let request = EndSurgesRequest {
            target: Some(target),
        };
        match self {
            Self::Local(drainer) => {
                let stop = Stop::after(END_SURGES_DEADLINE, CancellationToken::new());
                drainer.end_surges(request, stop).await
            }
            Self::Remote(client) => client.end_surges(request, END_SURGES_DEADLINE).await,
        }
    }

    /// Makes one call, which ends after `limit` at the latest, or when `cancel` is cancelled. Every message, including
    /// the last, goes to `progress`.
    pub(super) async fn drain(
        &self,
        request: DrainRequest,
        limit: Duration,
        cancel: CancellationToken,
        progress: Progress<DrainResponse>,
    ) -> Result<(), Failure> {
        match self {
            Self::Local(drainer) => {
                let stop = Stop::after(limit, cancel);
                let answer = drainer.drain(request, stop, Some(progress.clone())).await?;
                progress.send_replace(Some(answer));
                Ok(())
            }
            Self::Remote(client) => {
                let follow = async {
                    let mut stream = client
                        .stream_drain(request, limit.max(SHORTEST_REMOTE_CALL))
                        .await?;
                    while let Some(message) = stream.next().await? {
                        progress.send_replace(Some(message));
                    }
                    Ok(())
                };
                cancel.run_until_cancelled(follow).await.unwrap_or(Ok(()))
            }
        }
    }
}
