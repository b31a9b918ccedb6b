//! Printing what happens in a maintenance, each thing once, and where it stands at the end.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp::drain::v1::{Hold, HoldStage, SurgeState};
use offramp::{Blocker, BlockerReason, text};
use offramp_decide::maintenance::{News, Spec};
use offramp_kinds::records::{MaintenancePhase, MaintenanceStatus, StoredBlocker};
use offramp_kinds::time;

use super::{Outcome, command};
use crate::drain::{BlockerLines, ProgressPrinter};
use crate::session::Session;
use crate::{maintenances, withdrawals};

pub(super) struct Transcript {
    progress: ProgressPrinter,
    spec: Spec,
    has_begun: bool,
    blockers: BlockerLines,
    /// A run that is stopping wants no turn, and so no longer says what kept it from one.
    stopped_on: Vec<StoredBlocker>,
    /// The Nodes that have been called drained. One whose command fails goes back to that stage.
    drained: BTreeSet<String>,
}

impl Transcript {
    pub(super) fn new(session: &Session, spec: &Spec, command: &[String]) -> Self {
        // The command writes to the same terminal, and would tear a status line.
        let progress = match command.is_empty() {
            true => ProgressPrinter::new(session),
            false => ProgressPrinter::without_status(session),
        };
        Self {
            progress,
            spec: spec.clone(),
            has_begun: false,
            blockers: BlockerLines::default(),
            stopped_on: Vec::new(),
            drained: BTreeSet::new(),
        }
    }

    pub(super) fn print(&mut self, news: Vec<News>, status: &MaintenanceStatus) {
        if status.total > 0 && !std::mem::replace(&mut self.has_begun, true) {
            let verb = if status.phase == MaintenancePhase::Pending {
                "begins"
            } else {
                "carries on"
            };
            self.progress.line(&format!(
                "{} {verb}: {}",
                self.spec.name,
                maintenances::counts(status)
            ));
        }
        for news in news {
            match news {
                News::Stage { node, after, .. } => self.print_stage(&node, &after, status),
                News::CommandHangs { node } => {
                    self.progress.line(&format!(
                        "node/{node} has rebooted, so its command, which still runs, is killed"
                    ));
                }
                News::Forcing { node, pod } => {
                    let pod = pod.pod.unwrap_or_default();
                    self.progress.line(&format!(
                        "{pod} loses its grace period, because node/{node} has long been down"
                    ));
                }
                News::Exposed { pod, .. } => match (
                    pod.owner.clone().unwrap_or_default(),
                    pod.state(),
                    &pod.withdrawal,
                ) {
                    (owner, SurgeState::Undone | SurgeState::Skipped, _) | (owner, _, None) => {
                        self.progress
                            .line(&format!("{owner} could not surge: {}", pod.why));
                    }
                    (owner, _, Some(withdrawal)) => self
                        .progress
                        .write(|page| withdrawals::warn(page, &owner, withdrawal)),
                },
            }
        }
        let mut blockers = Vec::from_iter(status.blockers.iter().map(Blocker::from));
        // Nothing is known of the moved pods yet.
        blockers.retain(|it| {
            it.reason() != BlockerReason::MovedPodsNotReady
                || !it.waiting_can_help
                || it.object.as_ref().is_some_and(|it| it.kind != "Node")
        });
        // A Node that waits to be released is what was asked for, so it is shown as waiting and not as blocked.
        blockers
            .iter_mut()
            .for_each(|it| it.waiting_can_help |= it.reason() == BlockerReason::Held);
        self.blockers.print(&self.progress, &blockers);
        self.progress.status(&maintenances::counts(status));
    }

    fn print_stage(&mut self, node: &str, hold: &Hold, status: &MaintenanceStatus) {
        let what = match hold.stage() {
            HoldStage::Draining => "is cordoned, and drains".to_owned(),
            HoldStage::Drained if self.drained.insert(node.to_owned()) => "is drained".to_owned(),
            HoldStage::Settling => {
                "is given back; its slot is free once it and the moved pods are Ready".to_owned()
            }
            HoldStage::Done if hold.skipped => {
                "is skipped: it was given back, or began to be removed, before its maintenance"
                    .to_owned()
            }
            HoldStage::Done => {
                let took = hold
                    .start_time
                    .and_then(time::from_proto)
                    .map(|start| time::elapsed(start, Timestamp::now()));
                format!(
                    "is done after {} ({} of {})",
                    time::brief(took.unwrap_or_default()),
                    status.done,
                    status.total
                )
            }
            _ => return,
        };
        self.progress.line(&format!("node/{node} {what}"));
    }

    pub(super) fn command(&self, node: &str, words: &[String]) {
        self.progress
            .write(|page| page.unwrapped(&format!("node/{node}: {}", command::quoted(words))));
    }

    pub(super) fn stopping(&mut self, status: &MaintenanceStatus, is_running_a_command: bool) {
        self.stopped_on = status.blockers.clone();
        if is_running_a_command {
            self.progress
                .line("Waiting for the commands that are running. Ctrl-C does not wait.");
        }
    }

    pub(super) fn timed_out(&self) {
        self.progress
            .line("The time is up, so the commands that are running are killed.");
    }

    pub(super) fn ending(&self, outcome: Outcome, status: &MaintenanceStatus) {
        let name = &self.spec.name;
        let verdict = match outcome {
            Outcome::Complete => "is complete",
            Outcome::LeftOut => "has drained its Nodes",
            Outcome::Interrupted => "was interrupted",
            Outcome::CommandFailed | Outcome::Blocked => "has stopped",
            Outcome::TakenOver => {
                "stops, because another run of it is at work, or somebody has restored it"
            }
        };
        self.progress.write(|page| {
            page.gap();
            page.line(&format!(
                "{name} {verdict}: {}.",
                maintenances::counts(status)
            ));
            if outcome == Outcome::TakenOver {
                return;
            }
            maintenances::left_alone(page, status);
            let restore = self.spec.restore_command(&["--name", name]);
            match outcome {
                Outcome::Complete | Outcome::TakenOver => {}
                Outcome::LeftOut => {
                    let nodes = Vec::from_iter(status.nodes.iter().map(|it| &it.name));
                    page.remedy(
                        "",
                        &format!(
                            "Out: {}. To give all back: {restore}",
                            text::capped_list(&nodes, 10)
                        ),
                    );
                }
                Outcome::CommandFailed | Outcome::Interrupted | Outcome::Blocked => {
                    maintenances::nodes_and_blockers(
                        page,
                        &self.with_what_was_in_the_way(status),
                        Timestamp::now(),
                    );
                    page.gap();
                    let ways =
                        "Run the same command again to go on. To give up, and give every Node back";
                    page.remedy("", &format!("{ways}: {restore}"));
                }
            }
        });
    }

    fn with_what_was_in_the_way(&self, status: &MaintenanceStatus) -> MaintenanceStatus {
        let is_missing = |it: &&StoredBlocker| {
            it.reason == BlockerReason::NodeUnavailable.label() && !status.blockers.contains(it)
        };
        let mut whole = status.clone();
        whole
            .blockers
            .extend(self.stopped_on.iter().filter(is_missing).cloned());
        whole
    }
}
