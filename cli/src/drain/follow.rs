//! Running one Node's drain to its end.
//!
//! [`NodeDrain`] says which call to make next. This makes it, and stops when the Node is drained (or cordoned, if only
//! that was asked for), at the time limit, on Ctrl-C, on an error that waiting cannot cure, when the cluster has never
//! answered, or when only another flag could help. A drain that stops early ends its surges.

use std::time::Duration;

use jiff::Timestamp;
use offramp::drain::v1::{DrainRequest, DrainResponse, DrainStage, DrainTarget};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure};
use offramp_decide::Clock;
use offramp_decide::node_drain::{Answer, DrainCall, Goal, NodeDrain, Terms};
use tokio::time::{Instant, sleep};

use super::{ProgressPrinter, time_limit::TimeLimit, transcript::Transcript};
use crate::{services::DrainClients, session::Session};

/// If the cluster's API has not answered once in this time, the drain gives up without waiting for its time limit.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_CALL: Duration = Duration::from_secs(1);

pub(super) struct Follower<'a> {
    clients: &'a DrainClients,
    session: &'a Session,
    transcript: Transcript<'a>,
    drain: NodeDrain,
    clock: Clock,
    started: Instant,
    limit: TimeLimit,
}

impl<'a> Follower<'a> {
    pub(super) fn new(
        clients: &'a DrainClients,
        session: &'a Session,
        progress: &'a ProgressPrinter,
        target: &DrainTarget,
        limit: TimeLimit,
    ) -> Self {
        let mut drain = NodeDrain::default();
        drain.set_target(target.clone());
        Self {
            clients,
            session,
            transcript: Transcript::new(progress, &target.node),
            drain,
            clock: Clock::default(),
            started: Instant::now(),
            limit,
        }
    }

    /// The last answer, with the removals and surges of all calls, and the error that ended the drain, if one did.
    pub(super) async fn run(mut self, terms: Terms) -> (DrainResponse, Result<(), Failure>) {
        let result = self.drain_until_done(terms).await;
        // The drain's own outcome is what the command reports, so a failure here is only printed.
        if let Some((DrainCall::EndSurges(request), deadline)) = self.next_call(Goal::EndSurges) {
            self.transcript.status("ending its surges");
            let answer = self.clients.clean_up.end_surges(request, deadline).await;
            self.hear(Answer::SurgesEnded(answer));
        }
        (self.transcript.into_summary(), result)
    }

    async fn drain_until_done(&mut self, terms: Terms) -> Result<(), Failure> {
        let mut result = Ok(());
        loop {
            if let Some((DrainCall::Stream { request, .. }, deadline)) =
                self.next_call(Goal::Drain(terms.clone().into()))
            {
                result = self.stream(*request, deadline).await;
                self.hear(Answer::Ended(result.clone()));
            }
            let last = self.transcript.summary();
            let has_seen_node = last.api_reached;
            // Once the drain is under way, every transient failure is retried. Before that, a slow or busy service is
            // worth waiting for, but one that cannot be reached is not.
            if let Err(failure) = &result
                && (!failure.is_transient() || (!has_seen_node && is_service_unreachable(failure)))
            {
                return result;
            }
            let is_done = matches!(last.stage(), DrainStage::Drained | DrainStage::Cordoned);
            let mut reasons = last.blockers.iter().map(Blocker::reason);
            let was_never_reached = !has_seen_node
                && reasons.any(|it| it == BlockerReason::ApiUnreachable)
                && self.started.elapsed() >= FIRST_CONTACT_TIMEOUT;
            if is_done || was_never_reached || needs_only_consent(last) {
                return Ok(());
            }

            let pause = self.clock.until(self.drain.due()).min(self.time_left());
            let interrupted = &self.session.interrupted;
            interrupted.run_until_cancelled(sleep(pause)).await;
            if self.time_left().is_zero() || interrupted.is_cancelled() {
                return if has_seen_node { Ok(()) } else { result };
            }
        }
    }

    async fn stream(&mut self, request: DrainRequest, deadline: Duration) -> Result<(), Failure> {
        let (client, session) = (&self.clients.work, self.session);
        let deadline = deadline.min(self.time_left()).max(SHORTEST_CALL);
        let follow = async {
            let mut stream = client.stream_drain(request, deadline).await?;
            while let Some(update) = stream.next().await? {
                self.limit.follow(&update, self.started.elapsed());
                self.hear(Answer::Progress(Box::new(update)));
                if needs_only_consent(self.transcript.summary()) {
                    break;
                }
            }
            Ok(())
        };
        session.interruptible(follow).await.unwrap_or(Ok(()))
    }

    /// Every answer is printed as it is heard, and here that stands for saving it.
    fn next_call(&mut self, goal: Goal) -> Option<(DrainCall, Duration)> {
        self.clock.advance(Timestamp::now());
        let call = self.drain.step(goal, true, &self.clock).call?;
        let deadline = call.deadline();
        Some((call, deadline))
    }

    fn hear(&mut self, answer: Answer) {
        self.clock.advance(Timestamp::now());
        self.drain.hear(&answer, &self.clock);
        self.transcript.print(answer, self.drain.is_surging());
    }

    fn time_left(&self) -> Duration {
        self.limit.left(self.started.elapsed())
    }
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
