//! Real Jaeger. The build that has a UI takes no OTLP, so a bridge forwards the spans as Zipkin JSON.

use std::{net::Ipv4Addr, path::Path};

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::{Span, span::SpanKind, status::StatusCode};
use serde_json::{Map, Value, json};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

use crate::api::{http, items};
use crate::process::{Process, command, free_port};
use crate::tools::tool;

/// Jaeger also listens on these, by default on fixed ports. Each gets a free port, so that several Jaegers can run.
const OTHER_LISTENERS: [&str; 8] = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
];

/// The tag that names the Pod which sent a span.
pub const INSTANCE: &str = "service.instance.id";

pub struct Jaeger {
    pub otlp_endpoint: String,
    pub(crate) otlp_port: u16,
    query: u16,
    _bridge: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
    _process: Process,
}

impl Jaeger {
    pub async fn start(folder: &Path) -> Self {
        let (query, zipkin) = (free_port(), free_port());
        let listeners = OTHER_LISTENERS.map(|flag| (flag, free_port()));
        let mut command = command(tool("jaeger-all-in-one"));
        let ours = [
            ("query.http-server.host-port", query),
            ("collector.zipkin.host-port", zipkin),
            ("reporter.grpc.host-port", listeners[1].1),
        ];
        command.args(
            listeners
                .iter()
                .chain(&ours)
                .map(|(flag, port)| format!("--{flag}=127.0.0.1:{port}")),
        );
        // Its own traces would go to a fixed port.
        command.env("JAEGER_DISABLED", "true");
        let mut process = Process::start(command, folder.join("jaeger.log"));
        process.listening(zipkin).await;
        process.listening(query).await;

        let incoming = TcpIncoming::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let otlp_address = incoming.local_addr().unwrap();
        let bridge = tokio::spawn(
            Server::builder()
                .serve_with_incoming(TraceServiceServer::new(Bridge { zipkin }), incoming),
        );
        Self {
            otlp_endpoint: format!("http://{otlp_address}"),
            otlp_port: otlp_address.port(),
            query,
            _bridge: AbortOnDropHandle::new(bridge),
            _process: process,
        }
    }

    pub fn url(&self, trace_id: &str) -> String {
        format!("http://127.0.0.1:{}/trace/{trace_id}", self.query)
    }

    /// The traces that Jaeger's query API returns for `path`.
    pub async fn query(&self, path: &str) -> Vec<Value> {
        let answer: Value = http(self.query, path, None)
            .await
            .map(|text| serde_json::from_str(&text).unwrap())
            .unwrap_or_default();
        items(&answer["data"]).to_vec()
    }

    /// The service and the name of each span.
    pub async fn spans(&self, trace_id: &str) -> Vec<(String, String)> {
        let trace = self
            .query(&format!("/api/traces/{trace_id}"))
            .await
            .pop()
            .unwrap_or_default();
        let service = |span: &Value| {
            trace["processes"][span["processID"].as_str().unwrap()]["serviceName"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        items(&trace["spans"])
            .iter()
            .map(|span| {
                (
                    service(span),
                    span["operationName"].as_str().unwrap().to_owned(),
                )
            })
            .collect()
    }
}

struct Bridge {
    zipkin: u16,
}

#[tonic::async_trait]
impl TraceService for Bridge {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let mut spans = Vec::new();
        for batch in request.into_inner().resource_spans {
            let resource = tags(&batch.resource.unwrap_or_default().attributes);
            spans.extend(
                batch
                    .scope_spans
                    .iter()
                    .flat_map(|scope| &scope.spans)
                    .map(|span| to_zipkin(span, &resource)),
            );
        }
        http(self.zipkin, "/api/v2/spans", Some(&json!(spans)))
            .await
            .ok_or_else(|| Status::unavailable("Jaeger refused the spans"))?;
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

fn to_zipkin(span: &Span, resource: &Map<String, Value>) -> Value {
    let hex = |bytes: &[u8]| {
        bytes
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    };
    let events = span.events.iter().map(|event| {
        json!({"timestamp": event.time_unix_nano / 1000, "value": format!("{} {}", event.name, json!(tags(&event.attributes)))})
    });
    let mut zipkin = json!({
        "traceId": hex(&span.trace_id), "id": hex(&span.span_id), "name": span.name,
        "timestamp": span.start_time_unix_nano / 1000,
        "duration": (span.end_time_unix_nano.saturating_sub(span.start_time_unix_nano) / 1000).max(1),
        "localEndpoint": {"serviceName": resource["service.name"]}, "tags": tags(&span.attributes),
        "annotations": events.collect::<Vec<_>>(),
    });
    // Zipkin has no resources, so the Pod's name goes on each span.
    zipkin["tags"][INSTANCE] = resource[INSTANCE].clone();
    if !span.parent_span_id.is_empty() {
        zipkin["parentId"] = json!(hex(&span.parent_span_id));
    }
    if span
        .status
        .as_ref()
        .is_some_and(|status| status.code() == StatusCode::Error)
    {
        zipkin["tags"]["error"] = json!("true");
    }
    match span.kind() {
        SpanKind::Client => zipkin["kind"] = json!("CLIENT"),
        SpanKind::Server => zipkin["kind"] = json!("SERVER"),
        _ => {}
    }
    zipkin
}

fn tags(attributes: &[KeyValue]) -> Map<String, Value> {
    let text = |value: &any_value::Value| match value {
        any_value::Value::StringValue(text) => text.clone(),
        any_value::Value::IntValue(number) => number.to_string(),
        other => format!("{other:?}"),
    };
    attributes
        .iter()
        .filter_map(|tag| {
            Some((
                tag.key.clone(),
                json!(text(tag.value.as_ref()?.value.as_ref()?)),
            ))
        })
        .collect()
}
