//! An ordinary web server, for the lab's real Pods. On SIGTERM it stops listening at once, and finishes the requests that
//! it has. Its argument is the Pod's address.

use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let answer = async || {
        tokio::time::sleep(Duration::from_millis(5)).await;
        "served"
    };
    let address: Ipv4Addr = std::env::args()
        .nth(1)
        .unwrap_or_default()
        .parse()
        .map_err(std::io::Error::other)?;
    let listener = TcpListener::bind((address, 8080)).await?;
    axum::serve(listener, axum::Router::new().fallback(answer))
        .with_graceful_shutdown(async move {
            terminate.recv().await;
        })
        .await
}
