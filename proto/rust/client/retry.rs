//! Which failures are retried, how soon, and how often in total.
//!
//! Only transient failures are retried, with exponential back-off. All calls on a connection share one retry budget:
//! each call adds a fraction of a retry to it, and each retry takes a whole one out. When the budget is empty, a
//! failure is returned at once, so retries cannot multiply the load on a service that is already failing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{sync::Arc, time::Duration};

use tower::retry::Policy;
use tower::retry::backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff};
use tower::retry::budget::{Budget, TpsBudget};
use tower::util::rng::HasherRng;

use crate::Failure;

/// The period over which a service's retry budget is counted.
pub const RETRY_WINDOW: Duration = Duration::from_secs(10);
/// Retries that are allowed however few calls there are.
pub const RETRY_FLOOR_PER_SECOND: u32 = 1;
/// Further retries allowed per call.
pub const RETRY_RATIO: f32 = 0.2;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
const JITTER: f64 = 0.5;

/// Totals since a connection was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryCounts {
    pub made: u64,
    pub refused: u64,
}

pub(super) struct RetryBudget {
    tokens: TpsBudget,
    made: AtomicU64,
    refused: AtomicU64,
}

impl Default for RetryBudget {
    fn default() -> Self {
        let tokens = TpsBudget::new(RETRY_WINDOW, RETRY_FLOOR_PER_SECOND, RETRY_RATIO);
        Self {
            tokens,
            made: AtomicU64::new(0),
            refused: AtomicU64::new(0),
        }
    }
}

impl RetryBudget {
    pub(super) fn counts(&self) -> RetryCounts {
        RetryCounts {
            made: self.made.load(Relaxed),
            refused: self.refused.load(Relaxed),
        }
    }

    fn withdraw(&self) -> bool {
        let granted = self.tokens.withdraw();
        let counter = if granted { &self.made } else { &self.refused };
        counter.fetch_add(1, Relaxed);
        granted
    }
}

#[derive(Clone)]
pub(super) struct BudgetedRetry {
    budget: Arc<RetryBudget>,
    backoff: ExponentialBackoff,
}

impl BudgetedRetry {
    /// The retry policy for one call. Creating it adds that call's `RETRY_RATIO` to the budget.
    pub(super) fn for_call(budget: Arc<RetryBudget>) -> Result<Self, Failure> {
        budget.tokens.deposit();
        let mut maker =
            ExponentialBackoffMaker::new(FIRST_BACKOFF, LONGEST_BACKOFF, JITTER, HasherRng::new())
                .map_err(|error| Failure::invalid(error.to_string()))?;
        Ok(Self {
            budget,
            backoff: maker.make_backoff(),
        })
    }
}

impl<Request: Clone, Response> Policy<Request, Response, Failure> for BudgetedRetry {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        _: &mut Request,
        result: &mut Result<Response, Failure>,
    ) -> Option<Self::Future> {
        let failure = result
            .as_ref()
            .err()
            .filter(|failure| failure.is_transient())?;
        if !self.budget.withdraw() {
            tracing::debug!(%failure, "the retry budget is spent");
            return None;
        }
        tracing::debug!(%failure, "retrying");
        Some(self.backoff.next_backoff())
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }
}
