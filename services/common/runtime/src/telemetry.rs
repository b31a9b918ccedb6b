//! Logs on standard error, and spans over OTLP.

use std::{env, io::IsTerminal, time::Duration};

use anyhow::Context;
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider};
use tonic::transport::ClientTlsConfig;
use tracing::Level;
use tracing_subscriber::filter::{EnvFilter, LevelFilter, Targets};
use tracing_subscriber::{Layer, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::recorded_span::{ChosenOrRandomIds, LOGS_ONLY};

/// Short, so that a killed program loses little of its trace.
const EXPORT_DELAY: Duration = Duration::from_millis(500);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_LOGS: &str = "warn,offramp=info,kube_client=off,opentelemetry_sdk=warn";
/// These crates log requests, headers or a kubeconfig at their verbose levels. So they are limited to warnings and
/// errors, whatever `RUST_LOG` asks for.
const MAY_LOG_CREDENTIALS: [&str; 7] = [
    "aws",
    "h2",
    "hyper",
    "kube_client",
    "rustls",
    "tower_http",
    "tonic",
];

pub(crate) struct Telemetry(SdkTracerProvider);

pub(crate) fn start(service: &'static str) -> anyhow::Result<Telemetry> {
    let provider = tracer_provider(service)?;
    opentelemetry::global::set_tracer_provider(provider.clone());
    let exported = Targets::new()
        .with_target("offramp", Level::INFO)
        .with_target(LOGS_ONLY, LevelFilter::OFF);
    let spans = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("offramp"))
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false)
        .with_filter(exported);

    let levels =
        EnvFilter::try_new(env::var("RUST_LOG").unwrap_or_else(|_| DEFAULT_LOGS.to_owned()))
            .context("RUST_LOG is not a valid filter")?;
    let no_credentials = Targets::new()
        .with_default(Level::TRACE)
        .with_targets(MAY_LOG_CREDENTIALS.map(|target| (target, Level::WARN)));
    let lines = fmt::layer().with_writer(std::io::stderr);
    let logs = if std::io::stderr().is_terminal() {
        lines.boxed()
    } else {
        lines.json().flatten_event(true).boxed()
    };

    tracing_subscriber::registry()
        .with(logs.with_filter(levels).with_filter(no_credentials))
        .with(spans)
        .try_init()?;
    Ok(Telemetry(provider))
}

/// Without an endpoint nothing is exported, but records and logs still get trace ids.
fn tracer_provider(service: &'static str) -> anyhow::Result<SdkTracerProvider> {
    let setting = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let is = |name: &str, value: &str| {
        setting(name).is_some_and(|found| found.eq_ignore_ascii_case(value))
    };

    let name = setting("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned());
    let resource = Resource::builder()
        .with_service_name(name)
        .with_attribute(KeyValue::new("service.instance.id", crate::pod_name()))
        .build();
    let provider = SdkTracerProvider::builder()
        .with_id_generator(ChosenOrRandomIds::default())
        .with_resource(resource);
    let endpoint = setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
        .or_else(|| setting("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let is_disabled = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
    if is_disabled {
        return Ok(provider.build());
    }
    let Some(endpoint) = endpoint else {
        return Ok(provider.build());
    };

    let mut exporter = SpanExporter::builder().with_tonic();
    if endpoint.starts_with("https:") {
        exporter = exporter.with_tls_config(ClientTlsConfig::new().with_enabled_roots());
    }
    let exporter = exporter
        .build()
        .context("the OTLP settings are not usable; offramp exports over gRPC")?;
    let mut batches = BatchConfigBuilder::default();
    if setting("OTEL_BSP_SCHEDULE_DELAY").is_none() {
        batches = batches.with_scheduled_delay(EXPORT_DELAY);
    }
    let processor = BatchSpanProcessor::builder(exporter)
        .with_batch_config(batches.build())
        .build();
    Ok(provider.with_span_processor(processor).build())
}

impl Telemetry {
    pub(crate) fn flush(self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::debug!(%error, "the last spans were not exported");
        }
    }
}
