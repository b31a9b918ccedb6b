//! Spans that outlive a process.
//!
//! An ordinary span is exported when it ends, by the process that holds it, so it cannot last across a fail-over. A
//! [`RecordedSpan`] is only a trace id and a span id, which any process can rebuild from the `traceparent` in a
//! record, and which its children refer to. The process that sees it end exports it, with the record's times.

use std::cell::Cell;
use std::time::SystemTime;

use offramp::trace;
use opentelemetry::context::FutureExt;
use opentelemetry::trace::{
    Span, SpanContext, SpanId, SpanKind, TraceContextExt, TraceFlags, TraceId, TraceState, Tracer,
};
use opentelemetry::{Context, KeyValue, global};
use opentelemetry_sdk::trace::{Config, IdGenerator, RandomIdGenerator, SamplingDecision};

/// The target of a `tracing` span that gives its fields to the logs, and is not exported.
pub const LOGS_ONLY: &str = "offramp::logs_only";

thread_local! {
    /// The ids for the span that is being exported. The SDK takes a span's ids only from its generator, which it
    /// calls on the thread that starts the span. So `export` puts them here for the generator to find.
    static CHOSEN_IDS: Cell<Option<(TraceId, SpanId)>> = const { Cell::new(None) };
}

#[derive(Debug, Default)]
pub(crate) struct ChosenOrRandomIds(RandomIdGenerator);

impl IdGenerator for ChosenOrRandomIds {
    fn new_trace_id(&self) -> TraceId {
        let chosen = CHOSEN_IDS.get().map(|(trace, _)| trace);
        chosen.unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        let chosen = CHOSEN_IDS.get().map(|(_, span)| span);
        chosen.unwrap_or_else(|| self.0.new_span_id())
    }
}

#[derive(Clone)]
pub struct RecordedSpan {
    ids: SpanContext,
    parent: Context,
}

impl RecordedSpan {
    /// The root of a new trace, as a `traceparent` to keep. `OTEL_TRACES_SAMPLER` decides whether it is sampled.
    pub fn new_root() -> String {
        let config = Config::default();
        let trace_id = config.id_generator.new_trace_id();
        let sampling =
            config
                .sampler
                .should_sample(None, trace_id, "", &SpanKind::Internal, &[], &[]);
        let is_sampled = sampling.decision == SamplingDecision::RecordAndSample;
        trace::format(&SpanContext::new(
            trace_id,
            config.id_generator.new_span_id(),
            TraceFlags::default().with_sampled(is_sampled),
            true,
            TraceState::NONE,
        ))
    }

    /// A parent whose children are not exported, here or in the services that they call.
    pub fn unsampled() -> Self {
        let random = RandomIdGenerator::default();
        let ids = SpanContext::new(
            random.new_trace_id(),
            random.new_span_id(),
            TraceFlags::default(),
            true,
            TraceState::NONE,
        );
        Self {
            ids,
            parent: Context::new(),
        }
    }

    /// None if `traceparent` is malformed.
    pub fn root(traceparent: &str) -> Option<Self> {
        Some(Self {
            ids: trace::parse(traceparent)?,
            parent: Context::new(),
        })
    }

    /// A child span whose id is derived from this span's id and `number`, so every process computes the same one.
    pub fn child(&self, number: u8) -> Self {
        let own_id = u64::from_be_bytes(self.ids.span_id().to_bytes());
        let child_id = own_id.wrapping_add(u64::from(number) + 1);
        Self {
            ids: SpanContext::new(
                self.ids.trace_id(),
                SpanId::from(child_id),
                self.ids.trace_flags(),
                true,
                TraceState::NONE,
            ),
            parent: self.context(),
        }
    }

    /// The spans that `work` starts become children of this one.
    pub fn around<Work: Future>(
        &self,
        work: Work,
    ) -> impl Future<Output = Work::Output> + use<Work> {
        work.with_context(self.context())
    }

    pub fn export(
        &self,
        name: &'static str,
        start: SystemTime,
        end: SystemTime,
        attributes: &[(&'static str, String)],
    ) {
        if !self.ids.is_sampled() {
            return;
        }
        let attributes = attributes
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| KeyValue::new(*key, value.clone()));
        let tracer = global::tracer("offramp");
        let builder = tracer
            .span_builder(name)
            .with_start_time(start)
            .with_attributes(attributes);
        CHOSEN_IDS.set(Some((self.ids.trace_id(), self.ids.span_id())));
        let mut span = builder.start_with_context(&tracer, &self.parent);
        CHOSEN_IDS.set(None);
        // The two times may come from different clocks.
        span.end_with_timestamp(end.max(start));
    }

    fn context(&self) -> Context {
        Context::new().with_remote_span_context(self.ids.clone())
    }
}
