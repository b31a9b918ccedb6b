//! The gRPC edge, and the rights that each request needs.

use futures::{StreamExt, TryStreamExt};
use offramp::drain::v1::drain_service_server::{DrainService, DrainServiceServer, SERVICE_NAME};
use offramp::drain::v1::{
    CheckMovedPodsRequest, CheckMovedPodsResponse, DrainRequest, DrainResponse, DrainTarget,
    EndSurgesRequest, EndSurgesResponse, PreviewDrainRequest, PreviewDrainResponse,
    PreviewDrainsRequest, PreviewDrainsResponse, StreamDrainRequest, StreamDrainResponse,
};
use offramp_runtime::{Access, Calls, MAX_REQUEST_BYTES, Messages, ServiceName, Verb};
use tonic::{Request, Response, Status, service::Routes};

use crate::Drainer;

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "drain",
};

pub fn routes(drainer: Drainer, calls: Calls) -> Routes {
    Routes::new(
        DrainServiceServer::new(Edge { drainer, calls })
            .max_decoding_message_size(MAX_REQUEST_BYTES),
    )
}

struct Edge {
    drainer: Drainer,
    calls: Calls,
}

#[tonic::async_trait]
impl DrainService for Edge {
    async fn preview_drain(
        &self,
        request: Request<PreviewDrainRequest>,
    ) -> Result<Response<PreviewDrainResponse>, Status> {
        // A dry run reaches the cluster's webhooks, which are trusted not to act on it.
        let access = |request: &PreviewDrainRequest| {
            access_to(Verb::Look, request.target.as_ref()).and_if(request.server_dry_run, Verb::Act)
        };
        self.calls
            .serve("PreviewDrain", request, access, |request, stop| {
                self.drainer.preview(request, stop)
            })
            .await
    }

    async fn preview_drains(
        &self,
        request: Request<PreviewDrainsRequest>,
    ) -> Result<Response<PreviewDrainsResponse>, Status> {
        let access = |request: &PreviewDrainsRequest| {
            Access::to(Verb::Look, request.cluster.as_ref())
                .and_if(request.server_dry_run, Verb::Act)
        };
        self.calls
            .serve("PreviewDrains", request, access, |request, stop| {
                self.drainer.preview_many(request, stop)
            })
            .await
    }

    async fn drain(
        &self,
        request: Request<DrainRequest>,
    ) -> Result<Response<DrainResponse>, Status> {
        self.calls
            .serve("Drain", request, drain_access, |request, stop| {
                self.drainer.drain(request, stop, None)
            })
            .await
    }

    async fn stream_drain(
        &self,
        request: Request<StreamDrainRequest>,
    ) -> Result<Response<Messages<StreamDrainResponse>>, Status> {
        let request = request.map(|request| request.drain.unwrap_or_default());
        let drainer = self.drainer.clone();
        let work =
            async move |request, stop, progress| drainer.drain(request, stop, Some(progress)).await;
        let answers = self
            .calls
            .serve_stream("StreamDrain", request, drain_access, work)
            .await?;
        let messages = answers.map_ok(|answer| StreamDrainResponse {
            progress: Some(answer),
        });
        Ok(Response::new(messages.boxed()))
    }

    async fn check_moved_pods(
        &self,
        request: Request<CheckMovedPodsRequest>,
    ) -> Result<Response<CheckMovedPodsResponse>, Status> {
        let access =
            |request: &CheckMovedPodsRequest| Access::to(Verb::Look, request.cluster.as_ref());
        self.calls
            .serve("CheckMovedPods", request, access, |request, stop| {
                self.drainer.check_moved_pods(request, stop)
            })
            .await
    }

    async fn end_surges(
        &self,
        request: Request<EndSurgesRequest>,
    ) -> Result<Response<EndSurgesResponse>, Status> {
        let access = |request: &EndSurgesRequest| access_to(Verb::Act, request.target.as_ref());
        self.calls
            .serve("EndSurges", request, access, |request, stop| {
                self.drainer.end_surges(request, stop)
            })
            .await
    }
}

fn access_to(verb: Verb, target: Option<&DrainTarget>) -> Access {
    Access::to(verb, target.and_then(|target| target.cluster.as_ref()))
}

fn drain_access(request: &DrainRequest) -> Access {
    let options = request.options.as_ref();
    // With no grace period, the pod object goes before its processes do. Fencing has the same effect, so this needs
    // the same verb.
    let no_grace = options.is_some_and(|options| options.grace_period_seconds == Some(0));
    access_to(Verb::Act, request.target.as_ref())
        .and_if(
            options.is_some_and(|options| options.override_pdbs_after.is_some()),
            Verb::Override,
        )
        .and_if(request.fence.is_some() || no_grace, Verb::Fence)
}
