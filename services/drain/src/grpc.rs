//! The gRPC edge, and the rights that each request needs.
//!
//! The calls' futures hold whole Nodes and pods. Moved about unboxed, they overflow the stack of a debug build.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use offramp::drain::v1::drain_service_server::{DrainService, DrainServiceServer, SERVICE_NAME};
use offramp::drain::v1::*;
use offramp_clusters::api_timed_out;
use offramp_runtime::{Access, Calls, MAX_REQUEST_BYTES, Messages, ServiceName, Stop, Verb};
use tonic::{Request, Response, Status, service::Routes};

use crate::calls::{drain, maintenance, moved_pods, preview, volumes};
use crate::request::Management;

pub const NAME: ServiceName = ServiceName {
    grpc: SERVICE_NAME,
    resource: "drain",
};

pub fn routes(management: Arc<Management>, calls: Calls) -> Routes {
    let server = DrainServiceServer::new(Edge { management, calls });
    Routes::new(server.max_decoding_message_size(MAX_REQUEST_BYTES))
}

struct Edge {
    management: Arc<Management>,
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
        let work = |request, stop| Box::pin(preview::preview(&self.management, request, stop));
        self.calls
            .serve("PreviewDrain", request, access, work)
            .await
    }

    async fn preview_drains(
        &self,
        request: Request<PreviewDrainsRequest>,
    ) -> Result<Response<PreviewDrainsResponse>, Status> {
        let access = |request: &PreviewDrainsRequest| {
            // Selecting is the first step of a real drain, whose caller need not hold "look".
            let verb = if request.only_select {
                Verb::Act
            } else {
                Verb::Look
            };
            Access::to(verb, request.cluster.as_ref()).and_if(request.server_dry_run, Verb::Act)
        };
        let work = |request, stop| Box::pin(preview::preview_many(&self.management, request, stop));
        self.calls
            .serve("PreviewDrains", request, access, work)
            .await
    }

    async fn drain(
        &self,
        request: Request<DrainRequest>,
    ) -> Result<Response<DrainResponse>, Status> {
        let work = |request, stop| Box::pin(drain::drain(&self.management, request, stop, None));
        self.calls.serve("Drain", request, drain_access, work).await
    }

    async fn stream_drain(
        &self,
        request: Request<StreamDrainRequest>,
    ) -> Result<Response<Messages<StreamDrainResponse>>, Status> {
        let request = request.map(|request| request.drain.unwrap_or_default());
        let management = self.management.clone();
        let work = async move |request, stop, progress| {
            Box::pin(drain::drain(&management, request, stop, Some(progress))).await
        };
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
        let work = |request, stop: Stop| async move {
            let checking = Box::pin(moved_pods::check(&self.management.workloads, request));
            stop.before(checking).await.ok_or_else(api_timed_out)?
        };
        self.calls
            .serve("CheckMovedPods", request, access, work)
            .await
    }

    async fn end_surges(
        &self,
        request: Request<EndSurgesRequest>,
    ) -> Result<Response<EndSurgesResponse>, Status> {
        let access = |request: &EndSurgesRequest| access_to(Verb::Act, request.target.as_ref());
        let work = |request, stop| Box::pin(drain::end_surges(&self.management, request, stop));
        self.calls.serve("EndSurges", request, access, work).await
    }

    async fn list_nodes(
        &self,
        request: Request<ListNodesRequest>,
    ) -> Result<Response<ListNodesResponse>, Status> {
        let access = |request: &ListNodesRequest| Access::to(Verb::Look, request.cluster.as_ref());
        let work = |request, stop: Stop| async move {
            stop.before(Box::pin(maintenance::list(&self.management, request)))
                .await
                .ok_or_else(api_timed_out)?
        };
        self.calls.serve("ListNodes", request, access, work).await
    }

    async fn mark_node(
        &self,
        request: Request<MarkNodeRequest>,
    ) -> Result<Response<MarkNodeResponse>, Status> {
        let access = |request: &MarkNodeRequest| Access::to(Verb::Act, request.cluster.as_ref());
        let work = |request, stop: Stop| async move {
            stop.before(Box::pin(maintenance::mark(&self.management, request)))
                .await
                .ok_or_else(api_timed_out)?
        };
        self.calls.serve("MarkNode", request, access, work).await
    }

    async fn restore_nodes(
        &self,
        request: Request<RestoreNodesRequest>,
    ) -> Result<Response<RestoreNodesResponse>, Status> {
        let access =
            |request: &RestoreNodesRequest| Access::to(Verb::Act, request.cluster.as_ref());
        let work = |request, stop: Stop| async move {
            stop.before(Box::pin(maintenance::restore(
                &self.management,
                request,
                &stop,
            )))
            .await
            .ok_or_else(api_timed_out)?
        };
        self.calls
            .serve("RestoreNodes", request, access, work)
            .await
    }

    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> Result<Response<ListVolumesResponse>, Status> {
        let access =
            |request: &ListVolumesRequest| Access::to(Verb::Look, request.cluster.as_ref());
        let work = |request, stop: Stop| async move {
            let listing = Box::pin(volumes::list(&self.management.workloads, request));
            stop.before(listing).await.ok_or_else(api_timed_out)?
        };
        self.calls.serve("ListVolumes", request, access, work).await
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
