//! W3C trace context, as the `traceparent` header spells it.

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub const TRACEPARENT: &str = "traceparent";

/// The header value that makes a remote span a child of `span`. None if nothing traces it.
pub fn traceparent(span: &Span) -> Option<String> {
    let context = span.context();
    let span = context.span();
    let ids = span.span_context();
    ids.is_valid().then(|| format(ids))
}

pub fn format(ids: &SpanContext) -> String {
    format!(
        "00-{}-{}-{:02x}",
        ids.trace_id(),
        ids.span_id(),
        ids.trace_flags().to_u8()
    )
}

pub fn trace_id(traceparent: &str) -> Option<String> {
    parse(traceparent).map(|ids| ids.trace_id().to_string())
}

/// Makes `span`, which must not have been entered yet, a child of `traceparent`. A malformed value is ignored.
pub fn adopt(span: &Span, traceparent: &str) {
    if let Some(parent) = parse(traceparent) {
        // This fails only where no tracer is installed.
        let _ = span.set_parent(Context::new().with_remote_span_context(parent));
    }
}

/// None if `traceparent` is malformed.
pub fn parse(traceparent: &str) -> Option<SpanContext> {
    let mut parts = traceparent.split('-').skip(1);
    let trace = TraceId::from_hex(parts.next()?).ok()?;
    let span = SpanId::from_hex(parts.next()?).ok()?;
    let flags = TraceFlags::new(u8::from_str_radix(parts.next()?, 16).ok()?) & TraceFlags::SAMPLED;
    Some(SpanContext::new(trace, span, flags, true, TraceState::NONE)).filter(SpanContext::is_valid)
}
