//! `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use axum::Router;
use axum::routing::{MethodRouter, get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::net::TcpListener;

use crate::metrics;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What `/healthz` and `/readyz` answer. A program starts as live and not ready.
#[derive(Clone)]
pub struct Probes {
    pub liveness: Probe,
    pub readiness: Probe,
}

#[derive(Clone)]
pub struct Probe(Arc<AtomicBool>);

impl Probe {
    fn new(passes: bool) -> Self {
        Self(Arc::new(AtomicBool::new(passes)))
    }

    pub fn set(&self, passes: bool) {
        self.0.store(passes, Ordering::Relaxed);
    }

    fn route(&self, failure: &'static str) -> MethodRouter {
        let passes = self.0.clone();
        get(async move || match passes.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, failure),
        })
    }
}

/// Serves in the background for as long as the program runs. With no address it serves nothing.
pub async fn serve(address: Option<SocketAddr>) -> anyhow::Result<Probes> {
    let probes = Probes {
        liveness: Probe::new(true),
        readiness: Probe::new(false),
    };
    let Some(address) = address else {
        return Ok(probes);
    };
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    let routes = Router::new()
        .route("/healthz", probes.liveness.route("not healthy\n"))
        .route("/readyz", probes.readiness.route("not ready\n"))
        .route(
            "/metrics",
            get(async || {
                let text = metrics::render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
                text.map(|text| ([(CONTENT_TYPE, OPENMETRICS)], text))
            }),
        );
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(probes)
}
