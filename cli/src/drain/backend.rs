//! The drain service, in this process or deployed.

use std::time::Duration;

use offramp::Failure;
use offramp::client::DrainClient;
use offramp::drain::v1::{DrainRequest, DrainResponse, PreviewDrainRequest, PreviewDrainResponse};
use offramp_drain::{Drainer, Live};

use crate::session::Session;

const PREVIEW_DEADLINE: Duration = Duration::from_secs(30);
/// A deployed service shows progress only by answering.
const REMOTE_CALL: Duration = Duration::from_secs(3);

pub(super) enum Backend {
    Local(Drainer),
    Remote(DrainClient),
}

impl Backend {
    pub(super) async fn new(session: &Session) -> anyhow::Result<Self> {
        Ok(match session.service().await? {
            Some(service) => Self::Remote(DrainClient::new(service)),
            None => Self::Local(Drainer::new(session.workloads().await?.clone())),
        })
    }

    /// An unreachable API is an error here: a person is waiting.
    pub(super) async fn preview(
        &self,
        request: PreviewDrainRequest,
        session: &Session,
    ) -> anyhow::Result<PreviewDrainResponse> {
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
            .with_remedy(&blocker.remedy)
            .into()),
            None => Ok(preview),
        }
    }

    /// One call, of at most `limit`. A call to a deployed service is short, so an interrupt waits for its answer.
    pub(super) async fn drain(
        &self,
        request: DrainRequest,
        limit: Duration,
        stop: offramp_runtime::Stop,
        live: Live,
    ) -> Result<DrainResponse, Failure> {
        match self {
            Self::Local(drainer) => drainer.drain(request, stop, Some(live)).await,
            Self::Remote(client) => {
                client
                    .drain(request, limit.clamp(Duration::from_secs(1), REMOTE_CALL))
                    .await
            }
        }
    }
}
