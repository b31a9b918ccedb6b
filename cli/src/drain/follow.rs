//! Draining one Node to its end, and telling the user as it goes.

use std::{collections::BTreeSet, time::Duration};

use offramp::drain::v1::{DrainRequest, DrainResponse, DrainStage, RemovalMethod};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, text};
use offramp_runtime::Stop;
use tokio::time::Instant;

use super::{Progress, backend::Backend};
use crate::{blockers, session::Session};

/// A cluster that has not answered once by then is an error, not a wait.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(super) struct Follower<'a> {
    backend: &'a Backend,
    session: &'a Session,
    progress: &'a Progress,
    removals_told: usize,
    blockers_told: BTreeSet<(i32, String)>,
}

impl<'a> Follower<'a> {
    pub(super) fn new(backend: &'a Backend, session: &'a Session, progress: &'a Progress) -> Self {
        Self {
            backend,
            session,
            progress,
            removals_told: 0,
            blockers_told: BTreeSet::new(),
        }
    }

    /// The last answer, with the removals of all calls. A zero `timeout` is for ever.
    pub(super) async fn run(
        mut self,
        mut request: DrainRequest,
        timeout: Duration,
    ) -> Result<DrainResponse, Failure> {
        let started = Instant::now();
        let left = || {
            if timeout.is_zero() {
                Duration::MAX
            } else {
                timeout.saturating_sub(started.elapsed())
            }
        };
        let mut last = DrainResponse::default();
        loop {
            // A deployed service's first short call may end before it has read the Cluster.
            let is_slow = |failure: &Failure| {
                failure.reason == ErrorReason::ApiError && started.elapsed() < FIRST_CONTACT
            };
            match self.call(request.clone(), left(), last.api_reached).await {
                Ok(mut answer) => {
                    answer.removed.splice(0..0, last.removed);
                    answer.api_reached |= last.api_reached;
                    request.checkpoint.clone_from(&answer.checkpoint);
                    last = answer;
                }
                Err(failure) if failure.is_transient() && last.api_reached => {
                    self.progress.status(&failure.message);
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
                Err(failure)
                    if is_slow(&failure)
                        && !left().is_zero()
                        && !self.session.interrupted.is_cancelled() =>
                {
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                    continue;
                }
                Err(failure) => return Err(failure),
            }
            let done = matches!(last.stage(), DrainStage::Drained | DrainStage::Cordoned);
            let never_reached = !last.api_reached && started.elapsed() >= FIRST_CONTACT;
            if done
                || never_reached
                || needs_only_consent(&last)
                || left().is_zero()
                || self.session.interrupted.is_cancelled()
            {
                return Ok(last);
            }
        }
    }

    async fn call(
        &mut self,
        request: DrainRequest,
        limit: Duration,
        reached: bool,
    ) -> Result<DrainResponse, Failure> {
        let (live, mut updates) = tokio::sync::watch::channel(DrainResponse::default());
        let enough = self.session.interrupted.child_token();
        let mut call = std::pin::pin!(self.backend.drain(
            request,
            limit,
            Stop::after(limit, enough.clone()),
            live
        ));
        let mut contact = std::pin::pin!(tokio::time::sleep(FIRST_CONTACT));
        self.removals_told = 0;
        let answer = loop {
            let silent = !reached && !updates.borrow().api_reached && !enough.is_cancelled();
            tokio::select! {
                answer = &mut call => break answer?,
                () = &mut contact, if silent => enough.cancel(),
                Ok(()) = updates.changed() => {
                    let update = updates.borrow_and_update().clone();
                    self.tell(&update);
                    if needs_only_consent(&update) {
                        enough.cancel();
                    }
                }
            }
        };
        self.tell(&answer);
        Ok(answer)
    }

    fn tell(&mut self, answer: &DrainResponse) {
        for removed in answer.removed.iter().skip(self.removals_told) {
            let pod = removed.pod.clone().unwrap_or_default();
            let how = match removed.method() {
                RemovalMethod::BudgetOverridden => {
                    format!(
                        "deleted, overriding {}",
                        text::capped_list(&removed.budgets, 3)
                    )
                }
                RemovalMethod::Fenced => "deleted by fencing".to_owned(),
                RemovalMethod::Evicted | RemovalMethod::Unspecified => "evicted".to_owned(),
            };
            self.progress
                .line(&format!("pod {}/{} {how}", pod.namespace, pod.name));
        }
        self.removals_told = answer.removed.len();

        for group in blockers::grouped(&answer.blockers) {
            let Some(first) = group
                .first()
                .filter(|first| first.reason() != BlockerReason::PodTerminating)
            else {
                continue;
            };
            let about = first
                .owner
                .as_ref()
                .or(first.object.as_ref())
                .map(ToString::to_string)
                .unwrap_or_default();
            if self.blockers_told.insert((first.reason, about)) {
                let lead = if first.waiting_can_help {
                    "waiting: "
                } else {
                    "blocked: "
                };
                let remedy = if first.waiting_can_help {
                    ""
                } else {
                    &first.remedy
                };
                let text = format!(
                    "{}: {}. {remedy}",
                    blockers::subjects(&group),
                    first.message.trim_end_matches('.')
                );
                self.progress.write(|page| page.hanging(lead, &text));
            }
        }
        let waiting = answer
            .blockers
            .first()
            .map(|top| format!("; {}", top.message))
            .unwrap_or_default();
        self.progress.status(&format!(
            "node/{}: {} left{waiting}",
            answer.node,
            text::count(answer.pods_remaining as usize, "pod")
        ));
    }
}

/// Only another flag can help, so there is no point in waiting for the timeout.
fn needs_only_consent(answer: &DrainResponse) -> bool {
    let consent = |blocker: &Blocker| {
        matches!(
            blocker.reason(),
            BlockerReason::PodWithoutController | BlockerReason::PodWithLocalData
        )
    };
    answer.pods_remaining > 0
        && answer.blocker_count == answer.pods_remaining
        && answer.blockers.iter().all(consent)
}
