//! What happens around every RPC: trace, caller, limits, deadline, metrics and the status code.
//!
//! Every handler goes through [`Calls::serve`]. Its work starts only once the caller has been admitted and the call
//! has a slot. The deadline is not enforced here: the work is given a [`Stop`], and has to answer when that is
//! reached.

use std::sync::Arc;

use offramp::{ClusterRef, ErrorReason, Failure, trace};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status, metadata::MetadataMap};
use tracing::{Instrument, Span, field};

use crate::auth::{Access, Reviews, Verb};
use crate::gate::{Arrival, Refusal};
use crate::{ServiceName, Stop, limits::Limits, metrics};

#[derive(Clone)]
pub struct Calls(Arc<Shared>);

struct Shared {
    name: ServiceName,
    /// None under `--insecure`.
    reviews: Option<Reviews>,
    limits: Limits,
    shutdown: CancellationToken,
    durations: metrics::Durations,
}

impl Calls {
    pub(crate) fn new(
        name: ServiceName,
        reviews: Option<Reviews>,
        limits: Limits,
        shutdown: CancellationToken,
    ) -> Self {
        let durations = metrics::durations(
            "rpc_duration_seconds",
            "Calls served, by method and status code",
        );
        Self(Arc::new(Shared {
            name,
            reviews,
            limits,
            shutdown,
            durations,
        }))
    }

    /// Serves one unary call. `access` says which rights the message needs, and `work` produces the answer.
    pub async fn serve<Message, Answer, Work>(
        &self,
        method: &'static str,
        request: Request<Message>,
        access: impl FnOnce(&Message) -> Access,
        work: impl FnOnce(Message, Stop) -> Work,
    ) -> Result<Response<Answer>, Status>
    where
        Work: Future<Output = Result<Answer, Failure>>,
    {
        let (metadata, mut extensions, message) = request.into_parts();
        let Arrival(started) = extensions.remove().unwrap_or(Arrival(Instant::now()));
        let stop = Stop::for_call(&metadata, started, self.0.shutdown.clone());
        let span = self.span(method, &metadata);
        let access = access(&message);

        let call = async {
            if let Some(Refusal(failure)) = extensions.remove() {
                return Err(failure);
            }
            self.admit(method, &metadata, &access).await?;
            let _slot = self.0.limits.take(access.cluster.clone())?;
            work(message, stop).await
        };
        let result = call.instrument(span.clone()).await;

        let code = result
            .as_ref()
            .map_or_else(|failure| failure.code, |_| Code::Ok);
        span.record("rpc.grpc.status_code", code as i32);
        let labels = vec![("method", method.to_owned()), ("code", format!("{code:?}"))];
        self.0
            .durations
            .get_or_create(&labels)
            .observe(started.elapsed().as_secs_f64());
        result.map(Response::new).map_err(|failure| {
            span.record("otel.status_code", "error");
            tracing::warn!(parent: &span, ?code, %failure, "call failed");
            failure.into()
        })
    }

    /// The caller's name, if it has every right.
    pub(crate) async fn review(
        &self,
        metadata: &MetadataMap,
        access: &Access,
    ) -> Result<String, Failure> {
        // RBAC reads an empty namespace or name as "all", so the reference is validated before it is reviewed.
        if let Some(cluster) = &access.cluster {
            cluster.validate()?;
        }
        match &self.0.reviews {
            Some(reviews) => reviews.admit(metadata, access).await,
            None => Ok("anonymous".to_owned()),
        }
    }

    async fn admit(
        &self,
        method: &str,
        metadata: &MetadataMap,
        access: &Access,
    ) -> Result<(), Failure> {
        let caller = self.review(metadata, access).await?;
        let cluster = access.cluster.as_ref().map(ClusterRef::to_string);
        Span::current().record("offramp.cluster", &cluster);
        if access.verbs != [Verb::Look] {
            tracing::info!(caller, method, cluster, verbs = ?access.verbs, "acting for a caller");
        }
        Ok(())
    }

    fn span(&self, method: &'static str, metadata: &MetadataMap) -> Span {
        let span = tracing::info_span!(
            "rpc",
            otel.name = format!("{}/{method}", self.0.name.grpc),
            otel.kind = "server",
            otel.status_code = field::Empty,
            rpc.system = "grpc",
            rpc.service = self.0.name.grpc,
            rpc.method = method,
            rpc.grpc.status_code = field::Empty,
            offramp.cluster = field::Empty,
            trace_id = field::Empty,
        );
        if let Some(parent) = metadata
            .get(trace::TRACEPARENT)
            .and_then(|value| value.to_str().ok())
        {
            trace::adopt(&span, parent);
        }
        span.record(
            "trace_id",
            trace::traceparent(&span)
                .as_deref()
                .and_then(trace::trace_id),
        );
        span
    }
}

/// Runs a long computation on a blocking thread, so that it does not hold up other calls.
pub async fn off_the_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Failure::new(ErrorReason::ApiError, error.to_string()))?
}
