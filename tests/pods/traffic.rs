//! A move drops no request, with real Pods and kube-proxy.

use offramp_tests::traffic::{Move, measure};

async fn assert_no_new_connection_fails(how: Move) {
    let losses = measure(how).await;
    assert!(
        losses.new.sent > 1000 && losses.new.failed == 0,
        "{losses:?}"
    );
}

/// Without this, the others would also pass in a lab that cannot drop a request.
#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn a_surge_with_no_withdrawal_drops_requests() {
    let losses = measure(Move::Drain("--surge=always --withdraw-wait=0")).await;
    assert!(losses.new.failed > 0, "{losses:?}");
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn a_drain_drops_no_request() {
    assert_no_new_connection_fails(Move::Drain("--surge=always")).await;
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn a_machines_removal_drops_no_request() {
    assert_no_new_connection_fails(Move::Removal).await;
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn a_node_that_is_drained_beside_another_drops_no_request() {
    assert_no_new_connection_fails(Move::TwoDrains).await;
}
