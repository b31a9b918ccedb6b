//! Printing what happens in one Node's drain, each thing once, and summing up its calls.

use std::collections::{BTreeMap, BTreeSet};

use offramp::drain::v1::{DrainResponse, RemovalMethod, RemovedPod, SurgeState, SurgedPod};
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_decide::node_drain::Answer;

use super::ProgressPrinter;
use crate::{blockers, withdrawals};

pub(super) struct Transcript<'a> {
    progress: &'a ProgressPrinter,
    /// The last message. Its `removed` and `api_reached` cover all calls.
    summary: DrainResponse,
    /// How many of the removed pods are those of earlier calls.
    removed_earlier: usize,
    blockers: BlockerLines,
    /// The latest state of each surge, by its pod.
    surges: BTreeMap<String, SurgedPod>,
    warnings: withdrawals::Warnings,
}

impl<'a> Transcript<'a> {
    pub(super) fn new(progress: &'a ProgressPrinter, node: &str) -> Self {
        Self {
            progress,
            summary: DrainResponse {
                node: node.to_owned(),
                ..DrainResponse::default()
            },
            removed_earlier: 0,
            blockers: BlockerLines::default(),
            surges: BTreeMap::new(),
            warnings: withdrawals::Warnings::default(),
        }
    }

    pub(super) fn summary(&self) -> &DrainResponse {
        &self.summary
    }

    pub(super) fn into_summary(mut self) -> DrainResponse {
        self.summary.surges = self.surges.into_values().collect();
        self.summary
    }

    pub(super) fn status(&self, text: &str) {
        let node = &self.summary.node;
        self.progress.status(&format!("node/{node}: {text}"));
    }

    pub(super) fn print(&mut self, answer: Answer, is_surging: bool) {
        let progress = self.progress;
        match answer {
            Answer::Progress(update) => self.print_update(*update),
            Answer::Ended(result) => {
                self.removed_earlier = self.summary.removed.len();
                if let Err(failure) = result {
                    progress.status(&failure.message);
                }
            }
            Answer::SurgesEnded(Ok(answer)) => {
                self.print_surges(&answer.surges);
                self.forget_ended_waits(&answer.surges);
                if is_surging {
                    progress.line("Not every surge could be ended. Drain the Node again to carry on.");
                    let count = answer.blocker_count as usize;
                    progress.write(|page| blockers::render(page, &answer.blockers, count, None));
                }
            }
            Answer::SurgesEnded(Err(failure)) if is_surging => progress.line(&format!(
                "Pods on node/{} may still be isolated: {failure}. Drain the Node again to carry on.",
                self.summary.node
            )),
            Answer::SurgesEnded(Err(_)) | Answer::MovedPodsChecked(_) => {}
        }
    }

    /// The closing report has the drain's last blockers, and must not tell anybody to wait for a surge that has ended.
    fn forget_ended_waits(&mut self, surges: &[SurgedPod]) {
        for surge in surges
            .iter()
            .filter(|it| it.state() == SurgeState::Replaced)
        {
            let blockers = self
                .summary
                .blockers
                .iter_mut()
                .filter(|it| it.object == surge.pod);
            for blocker in blockers.filter(|it| it.reason() != BlockerReason::PodTerminating) {
                let pod = surge.pod.clone().unwrap_or_default();
                let stopping = Blocker::passing(
                    BlockerReason::PodTerminating,
                    pod,
                    "the pod has been evicted",
                );
                *blocker = Blocker {
                    owner: surge.owner.clone(),
                    ..stopping.with_remedy("Wait.")
                };
            }
        }
    }

    fn print_update(&mut self, mut update: DrainResponse) {
        self.print_surges(&update.surges);
        // A message lists only its own call's removals.
        let before = std::mem::take(&mut self.summary);
        let earlier = before.removed.iter().take(self.removed_earlier).cloned();
        update.removed.splice(0..0, earlier);
        update.api_reached |= before.api_reached;
        for removed in update.removed.iter().skip(before.removed.len()) {
            self.print_pod(&removed.pod, &describe_removal(removed));
        }
        self.blockers.print(self.progress, &update.blockers);
        // A pod's deletion can go through even after Ctrl-C, so the user is told of it beforehand.
        let is_news = |due: &&RemovedPod| !before.to_force.contains(due);
        for due in update.to_force.iter().filter(is_news) {
            let budgets = text::capped_list(&due.budgets, 3);
            let warning = format!("is about to be deleted, although {budgets} holds it");
            self.print_pod(&due.pod, &warning);
        }
        let left = text::count(update.pods_remaining as usize, "pod");
        let top = update
            .blockers
            .first()
            .map(|it| format!("; {}", it.message));
        self.summary = update;
        self.status(&format!("{left} left{}", top.unwrap_or_default()));
    }

    fn print_surges(&mut self, surges: &[SurgedPod]) {
        for surge in surges {
            let before = self.surges.insert(path(&surge.pod), surge.clone());
            if before
                .as_ref()
                .is_none_or(|before| before.state != surge.state)
            {
                self.print_state(surge);
            }
            let Some(withdrawal) = &surge.withdrawal else {
                continue;
            };
            if withdrawal.withdrawn
                && !before
                    .and_then(|it| it.withdrawal)
                    .is_some_and(|it| it.withdrawn)
            {
                self.print_pod(
                    &surge.pod,
                    &format!("is {}", withdrawals::brief(withdrawal)),
                );
            }
            if self.warnings.is_due(withdrawal) {
                let owner = surge.owner.clone().unwrap_or_default();
                self.progress
                    .write(|page| withdrawals::warn(page, &owner, withdrawal));
            }
        }
    }

    fn print_state(&self, surge: &SurgedPod) {
        let what = match (surge.state(), surge.why.as_str()) {
            (SurgeState::Isolated, _) => "surges: it serves on while its replacement starts",
            (SurgeState::Replaced, _) => "has been replaced",
            (SurgeState::CutShort, "") => "left before its replacement was seen Ready",
            (SurgeState::CutShort, why) => &format!("no longer surges: {why}"),
            (SurgeState::Undone, "") => "is back in its ReplicaSet",
            (SurgeState::Undone, why) => &format!("is back in its ReplicaSet: {why}"),
            (SurgeState::Skipped, why) => &format!("could not surge: {why}"),
            (SurgeState::Unspecified, _) => return,
        };
        self.print_pod(&surge.pod, what);
    }

    fn print_pod(&self, pod: &Option<ObjectRef>, what: &str) {
        self.progress.line(&format!("pod {} {what}", path(pod)));
    }
}

/// The reason, the owner or object, and `waiting_can_help` of each blocker that has been printed.
#[derive(Default)]
pub(crate) struct BlockerLines(BTreeSet<(i32, String, bool)>);

impl BlockerLines {
    pub(crate) fn print(&mut self, progress: &ProgressPrinter, blockers: &[Blocker]) {
        for group in blockers::grouped(blockers) {
            self.print_group(progress, &group);
        }
    }

    fn print_group(&mut self, progress: &ProgressPrinter, group: &[&Blocker]) {
        let Some(first) = group.first().filter(|first| is_worth_a_line(first)) else {
            return;
        };
        let about = first.owner.as_ref().or(first.object.as_ref());
        let about = about.map(ToString::to_string).unwrap_or_default();
        // One Node waits for its command, its reboot and its kubelet under this one reason, and each gets a line.
        let about = if first.reason() == BlockerReason::NodeNotBack {
            format!("{about}: {}", first.message)
        } else {
            about
        };
        let topic = (first.reason, about, first.waiting_can_help);
        if !self.0.insert(topic) {
            return;
        }
        let (lead, remedy) = match first.waiting_can_help {
            // Whoever is waited for may never come.
            true if matches!(
                first.reason(),
                BlockerReason::NodeUnavailable | BlockerReason::Held
            ) =>
            {
                ("waiting: ", first.remedy.as_str())
            }
            true => ("waiting: ", ""),
            false => ("blocked: ", first.remedy.as_str()),
        };
        let message = first.message.trim_end_matches('.');
        let facts = format!("{}: {message}", blockers::subjects(group));
        progress.write(|page| {
            let remedy = match page.is_pipe() {
                true => &text::first_remedy(remedy),
                false => remedy,
            };
            page.remedy(
                lead,
                &format!("{}. {remedy}", text::escape_backticks(&facts)),
            );
        });
    }
}

fn path(pod: &Option<ObjectRef>) -> String {
    let pod = pod.clone().unwrap_or_default();
    format!("{}/{}", pod.namespace, pod.name)
}

fn describe_removal(removed: &RemovedPod) -> String {
    let budgets = text::capped_list(&removed.budgets, 3);
    match removed.method() {
        RemovalMethod::BudgetOverridden => format!("deleted, overriding {budgets}"),
        RemovalMethod::Fenced => "deleted by fencing".to_owned(),
        RemovalMethod::GraceCut => {
            "lost its grace period: the Node has long been unreachable".to_owned()
        }
        RemovalMethod::Evicted | RemovalMethod::Unspecified => "evicted".to_owned(),
    }
}

/// Whether a blocker gets a line of its own. Those that are part of every drain show only in the status line.
fn is_worth_a_line(blocker: &Blocker) -> bool {
    use BlockerReason::*;
    match blocker.reason() {
        EarlierPodsFirst => false,
        // A surge has lines of its own.
        PodTerminating | RequestPending | WaitingForReplacement => !blocker.waiting_can_help,
        _ => true,
    }
}
