//! `maintain` and `restore`. [`Maintenance`] decides. This makes its calls, runs the command, and knows when to give up.

mod args;
mod command;
mod dry_run;
mod earlier_run;
pub(crate) mod restore;
mod transcript;

use std::time::{Duration, Instant};

pub(crate) use args::Args;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use offramp::client::DrainClient;
use offramp::drain::v1::HoldStage;
use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use offramp_decide::maintenance::{Action, Answer, Call, Goal, Maintenance, News, Situation};
use offramp_drive::Lanes;
use offramp_kinds::marks;
use offramp_kinds::records::{MaintenancePhase, MaintenanceStatus, NodeProgress};
use serde_json::json;

use self::transcript::Transcript;
use crate::Ending;
use crate::session::Session;
use crate::target::{Target, find};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Why a run ends.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Complete,
    /// The Nodes are drained, and stay out until `restore`.
    LeftOut,
    CommandFailed,
    Interrupted,
    Blocked,
    TakenOver,
}

pub(crate) async fn run(mut args: Args, session: &Session) -> anyhow::Result<Ending> {
    // Check the arguments before connecting, so that a missing kubeconfig does not hide a usage error.
    args.spec(None)?;
    command::check(&args.command)?;
    let cluster;
    (cluster, args.nodes) = find::nodes(
        &Target::nodes(&args.nodes, session)?,
        args.cluster.as_deref(),
        session,
    )
    .await?;
    let mut spec = args.spec(cluster)?;
    // An interrupt ends no call by itself: the machine says what is to stop.
    let client = session.drain_clients().await?.clean_up;
    let nodes = earlier_run::check(&client, &spec).await?;
    if args.dry_run {
        return dry_run::run(&client, nodes, &spec, &args.command, session).await;
    }
    if let (Some(name), None) = (&spec.cluster, args.load_balancer_wait) {
        let cluster = session.workloads().await?.cluster(name).await?;
        spec.load_balancer_wait = marks::duration(&cluster, marks::LOAD_BALANCER_WAIT)
            .ok()
            .flatten()
            .unwrap_or_default();
    }
    session.catch_interrupts()?;
    let name = spec.name.clone();
    let mut run = Run {
        transcript: Transcript::new(session, &spec, &args.command),
        machine: Maintenance::resume(spec, MaintenanceStatus::default(), fastrand::f64()),
        lanes: Lanes::default(),
        last_progress: Instant::now(),
        args: &args,
        session,
        client,
    };
    let outcome = run.until_it_ends().await?;
    let status = run.machine.status();
    run.transcript.ending(outcome, status);
    session.show(&json!({"name": name, "status": status}), |_, _| {})?;
    anyhow::ensure!(
        outcome != Outcome::CommandFailed,
        "the command failed, so no further Node is taken out"
    );
    let has_finished = matches!(outcome, Outcome::Complete | Outcome::LeftOut);
    Ok(Ending::blocked_if(
        !has_finished || run.machine.has_skipped_a_node(),
    ))
}

struct Run<'a> {
    args: &'a Args,
    session: &'a Session,
    client: DrainClient,
    machine: Maintenance,
    lanes: Lanes,
    transcript: Transcript,
    /// When a Node last reached another stage.
    last_progress: Instant,
}

impl Run<'_> {
    async fn until_it_ends(&mut self) -> Result<Outcome, Failure> {
        let mut stop = None;
        loop {
            let goal = if stop.is_some() {
                Goal::Stop
            } else {
                Goal::Run
            };
            for action in self.machine.step(
                &Situation {
                    goal,
                    ..Situation::default()
                },
                Timestamp::now(),
            ) {
                self.perform(action);
            }
            if let Some(refusal) = self.machine.refusal() {
                return Err(refusal);
            }
            let news = self.machine.take_news();
            if news.iter().any(|it| matches!(it, News::Stage { .. })) {
                self.last_progress = Instant::now();
            }
            self.transcript.print(news, self.machine.status());
            match stop {
                _ if self.machine.status().phase == MaintenancePhase::Complete => {
                    return Ok(Outcome::Complete);
                }
                Some(outcome) if self.machine.is_at_rest() => return Ok(outcome),
                Some(outcome)
                    if self.machine.is_running_a_command()
                        && self.has_timed_out()
                        && self.machine.has_ended_its_surges() =>
                {
                    self.transcript.timed_out();
                    return Ok(outcome);
                }
                Some(_) => {}
                None => {
                    stop = self.reason_to_stop();
                    if stop.is_some() {
                        self.transcript.stopping(
                            self.machine.status(),
                            self.machine.is_running_a_command() && !self.has_timed_out(),
                        );
                        continue;
                    }
                }
            }
            tokio::select! {
                (lane, answer) = self.lanes.next() => self.machine.hear(&lane, answer, Timestamp::now()),
                () = tokio::time::sleep(self.machine.wake_in()) => {}
                () = self.session.interrupted.cancelled(), if !self.session.interrupted.is_cancelled() => {}
            }
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Cancel(lane) => self.lanes.cancel(&lane),
            Action::Call(lane, Call::Command { node, uid }) => {
                let words = command::for_node(&self.args.command, &node);
                self.transcript.command(&node, &words);
                let ended =
                    command::run(words, uid, self.session.wants_data()).map(Answer::CommandEnded);
                self.lanes
                    .start(lane, std::future::ready(ended.into_stream().boxed()));
            }
            Action::Call(lane, call) => self
                .lanes
                .start(lane, offramp_drive::start_call(self.client.clone(), call)),
        }
    }

    fn reason_to_stop(&self) -> Option<Outcome> {
        let machine = &self.machine;
        let status = machine.status();
        // Only the marks are left to clear. To stop now would invite a run that begins again.
        if status.total > 0
            && status.waiting + status.out == 0
            && !machine.is_taken_over()
            && !self.has_timed_out()
        {
            None
        } else if self.session.interrupted.is_cancelled() {
            Some(Outcome::Interrupted)
        } else if machine.is_taken_over() {
            Some(Outcome::TakenOver)
        } else if machine.has_command_failed() {
            // The other Nodes that have had their command are still brought back.
            let is_on_its_way = |node: &&NodeProgress| {
                [HoldStage::Running, HoldStage::Rebooting]
                    .iter()
                    .any(|it| it.label() == node.stage)
            };
            let is_over = machine
                .status()
                .nodes
                .iter()
                .filter(is_on_its_way)
                .all(|it| self.needs_a_person(it, |_| true));
            (is_over || self.has_timed_out()).then_some(Outcome::CommandFailed)
        } else if machine.awaits_only_releases() {
            Some(Outcome::LeftOut)
        } else {
            (self.has_timed_out() || self.needs_only_consent()).then_some(Outcome::Blocked)
        }
    }

    fn has_timed_out(&self) -> bool {
        let (status, waited) = (self.machine.status(), self.last_progress.elapsed());
        match self.args.timeout {
            Some(timeout) => !timeout.is_zero() && waited >= timeout,
            // Whoever is to restore a Node may take hours.
            None => {
                let is_trouble = |reason| reason != BlockerReason::Held;
                let has_trouble = status
                    .blockers
                    .iter()
                    .any(|it| !it.waiting_can_help && it.reason != BlockerReason::Held.label());
                let is_cut_off = status
                    .blockers
                    .iter()
                    .any(|it| !it.waiting_can_help && it.object.kind == "Maintenance");
                waited >= DEFAULT_TIMEOUT
                    && !self.machine.is_running_a_command()
                    && has_trouble
                    && (is_cut_off
                        || status
                            .nodes
                            .iter()
                            .all(|it| self.needs_a_person(it, is_trouble)))
            }
        }
    }

    /// Only another flag can help, so there is no point in waiting.
    fn needs_only_consent(&self) -> bool {
        let status = self.machine.status();
        let is_consent = |reason| {
            matches!(
                reason,
                BlockerReason::PodWithoutController | BlockerReason::PodWithLocalData
            )
        };
        let mut reasons = status
            .blockers
            .iter()
            .map(|it| BlockerReason::from_label(&it.reason));
        !status.nodes.is_empty()
            && reasons.all(is_consent)
            && status
                .nodes
                .iter()
                .all(|it| self.needs_a_person(it, is_consent))
    }

    fn needs_a_person(&self, node: &NodeProgress, counts: impl Fn(BlockerReason) -> bool) -> bool {
        let node = ObjectRef::named("Node", &node.name);
        let mut blockers = self.machine.status().blockers.iter().map(Blocker::from);
        blockers.any(|it| !it.waiting_can_help && counts(it.reason()) && it.is_about(&node))
    }
}
