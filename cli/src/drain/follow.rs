//! Draining one Node to its end, and printing its progress.
//!
//! One call to the drain service may end before the drain does, so `Follower` calls again with the last checkpoint.
//! It stops when the Node is drained (or cordoned, if only that was asked for), at the timeout, on Ctrl-C, on an error
//! that waiting cannot cure, when the cluster has never answered, or when only another flag could help.
//!
//! The request asks the service to answer before it deletes a pod past its budget, and before the first surge. So the
//! user is told of each such deletion beforehand, and a drain that stops early knows whether it has surges to end.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use offramp::drain::v1::{DrainRequest, DrainResponse, DrainStage, RemovalMethod};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, text};
use offramp_kinds::time;
use tokio::time::Instant;

use super::{ProgressPrinter, surges::Surges};
use crate::{blockers, services::DrainClients, session::Session};

/// If the cluster's API has not answered once in this time, the drain gives up without waiting for its timeout.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_CALL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(super) struct Follower<'a> {
    clients: &'a DrainClients,
    session: &'a Session,
    progress: &'a ProgressPrinter,
    /// Whether any call has reached the workload cluster's API.
    pub has_seen_node: bool,
    /// How many of the present call's removed pods have been printed.
    removals_printed: usize,
    /// The reason, the owner or object, and `waiting_can_help` of each blocker that has been printed.
    blockers_printed: BTreeSet<(i32, String, bool)>,
    surges: Surges,
}

impl<'a> Follower<'a> {
    pub(super) fn new(
        clients: &'a DrainClients,
        session: &'a Session,
        progress: &'a ProgressPrinter,
    ) -> Self {
        Self {
            clients,
            session,
            progress,
            has_seen_node: false,
            removals_printed: 0,
            blockers_printed: BTreeSet::new(),
            surges: Surges::default(),
        }
    }

    /// The last answer, with the removals and surges of all calls. A zero `timeout` is for ever.
    pub(super) async fn run(
        &mut self,
        request: DrainRequest,
        timeout: Duration,
    ) -> Result<DrainResponse, Failure> {
        let target = request.target.clone().unwrap_or_default();
        let mut result = self.call_until_done(request, timeout).await;
        let is_drained = result
            .as_ref()
            .is_ok_and(|last| last.stage() == DrainStage::Drained);
        if self.surges.may_be_open && !is_drained {
            self.surges
                .end(&target, &self.clients.clean_up, self.progress)
                .await;
        }
        if let Ok(last) = &mut result {
            last.surges = self.surges.latest();
        }
        result
    }

    async fn call_until_done(
        &mut self,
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
        let mut last = DrainResponse {
            node: request.target.clone().unwrap_or_default().node,
            ..DrainResponse::default()
        };
        loop {
            request.caller_time = Some(time::to_proto(Timestamp::now()));
            let (message, result) = self.call(request.clone(), left()).await;
            if let Some(mut answer) = message {
                // An answer lists only its own call's removals, so put the earlier ones in front.
                answer.removed.splice(0..0, last.removed);
                self.has_seen_node |= answer.api_reached;
                answer.api_reached = self.has_seen_node;
                request.checkpoint.clone_from(&answer.checkpoint);
                for due in &answer.to_force {
                    let pod = due.pod.clone().unwrap_or_default();
                    let budgets = text::capped_list(&due.budgets, 3);
                    self.progress.line(&format!(
                        "pod {}/{} is about to be deleted, although {budgets} holds it",
                        pod.namespace, pod.name
                    ));
                    request.announced.push(due.clone());
                }
                self.surges.may_be_open |= answer.wants_surge;
                request.announce_surge = !self.surges.may_be_open;
                last = answer;
            }
            let is_over = left().is_zero() || self.session.interrupted.is_cancelled();
            if let Err(failure) = result {
                // Once the drain is under way, every transient failure is retried. Before that, a slow or busy
                // service is worth waiting for, but one that cannot be reached is not.
                let is_worth_retrying =
                    self.has_seen_node || (!is_over && !is_service_unreachable(&failure));
                if !failure.is_transient() || !is_worth_retrying {
                    return Err(failure);
                }
                self.progress.status(&failure.message);
                tokio::time::sleep(PAUSE_AFTER_FAILURE.min(left())).await;
            }
            let is_done = matches!(last.stage(), DrainStage::Drained | DrainStage::Cordoned);
            let is_unreachable = last
                .blockers
                .iter()
                .any(|it| it.reason() == BlockerReason::ApiUnreachable);
            let was_never_reached =
                is_unreachable && !self.has_seen_node && started.elapsed() >= FIRST_CONTACT_TIMEOUT;
            if is_done || is_over || was_never_reached || needs_only_consent(&last) {
                return Ok(last);
            }
        }
    }

    /// The call's last message, and how it ended.
    async fn call(
        &mut self,
        request: DrainRequest,
        limit: Duration,
    ) -> (Option<DrainResponse>, Result<(), Failure>) {
        let (client, session) = (&self.clients.work, self.session);
        self.removals_printed = 0;
        let mut last = None;
        let follow = async {
            let mut stream = client
                .stream_drain(request, limit.max(SHORTEST_CALL))
                .await?;
            while let Some(update) = stream.next().await? {
                self.print_update(&update);
                if needs_only_consent(last.insert(update)) {
                    break;
                }
            }
            Ok(())
        };
        let result = session.interruptible(follow).await.unwrap_or(Ok(()));
        (last, result)
    }

    fn print_update(&mut self, answer: &DrainResponse) {
        self.surges.print_changes(&answer.surges, self.progress);
        for removed in answer.removed.iter().skip(self.removals_printed) {
            let pod = removed.pod.clone().unwrap_or_default();
            let how = match removed.method() {
                RemovalMethod::BudgetOverridden => {
                    format!(
                        "deleted, overriding {}",
                        text::capped_list(&removed.budgets, 3)
                    )
                }
                RemovalMethod::Fenced => "deleted by fencing".to_owned(),
                RemovalMethod::GraceCut => {
                    "lost its grace period: the Node has long been unreachable".to_owned()
                }
                RemovalMethod::Evicted | RemovalMethod::Unspecified => "evicted".to_owned(),
            };
            self.progress
                .line(&format!("pod {}/{} {how}", pod.namespace, pod.name));
        }
        self.removals_printed = answer.removed.len();

        for group in blockers::grouped(&answer.blockers) {
            let Some(first) = group.first().filter(|first| is_worth_a_line(first)) else {
                continue;
            };
            let about = first
                .owner
                .as_ref()
                .or(first.object.as_ref())
                .map(ToString::to_string)
                .unwrap_or_default();
            let is_new =
                self.blockers_printed
                    .insert((first.reason, about, first.waiting_can_help));
            if is_new {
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
                let facts = format!(
                    "{}: {}",
                    blockers::subjects(&group),
                    first.message.trim_end_matches('.')
                );
                let text = format!("{}. {remedy}", offramp::text::escape_backticks(&facts));
                self.progress.write(|page| page.remedy(lead, &text));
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

/// Whether a blocker gets a line of its own. Those that are part of every drain show only in the status line.
fn is_worth_a_line(blocker: &Blocker) -> bool {
    // A surge has lines of its own.
    let is_surging =
        blocker.reason() == BlockerReason::WaitingForReplacement && blocker.waiting_can_help;
    !is_surging
        && !matches!(
            blocker.reason(),
            BlockerReason::PodTerminating
                | BlockerReason::RequestPending
                | BlockerReason::EarlierPodsFirst
        )
}

fn is_service_unreachable(failure: &Failure) -> bool {
    failure.reason == ErrorReason::Unspecified && failure.code != tonic::Code::DeadlineExceeded
}

/// Whether the drain waits only for the user's consent, which is `--force` or `--delete-emptydir-data`. Then there is
/// no point in waiting for the timeout.
fn needs_only_consent(answer: &DrainResponse) -> bool {
    let needs_consent = |blocker: &Blocker| {
        matches!(
            blocker.reason(),
            BlockerReason::PodWithoutController | BlockerReason::PodWithLocalData
        )
    };
    let waits_for_those = |blocker: &Blocker| blocker.reason() == BlockerReason::EarlierPodsFirst;
    // Blockers that need consent are sorted first, so a list that was cut short may hide a pod that can still leave.
    let is_complete = answer.blocker_count as usize == answer.blockers.len();
    is_complete
        && answer.blockers.iter().any(needs_consent)
        && answer
            .blockers
            .iter()
            .all(|blocker| needs_consent(blocker) || waits_for_those(blocker))
}
