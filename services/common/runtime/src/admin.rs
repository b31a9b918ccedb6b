//! `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use axum::{Router, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::net::TcpListener;

use crate::metrics;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What `/readyz` answers. It starts as not ready.
#[derive(Clone, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self, ready: bool) {
        self.0.store(ready, Ordering::Relaxed);
    }

    fn answer(&self) -> (StatusCode, &'static str) {
        match self.0.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        }
    }
}

/// Serves in the background for as long as the program runs. With no address it serves nothing.
pub async fn serve(address: Option<SocketAddr>) -> anyhow::Result<Readiness> {
    let readiness = Readiness::default();
    let Some(address) = address else {
        return Ok(readiness);
    };
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    let shown = readiness.clone();
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(move || std::future::ready(shown.answer())))
        .route(
            "/metrics",
            get(async || {
                let text = metrics::render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
                text.map(|text| ([(CONTENT_TYPE, OPENMETRICS)], text))
            }),
        );
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(readiness)
}
