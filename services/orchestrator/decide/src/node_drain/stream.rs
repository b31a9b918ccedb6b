//! What the messages of a drain's stream show.
//!
//! A message is *evidence* that drain works only if it comes from a complete, current view of the Node, and names a
//! blocker if anything remains.
//!
//! A request of drain's to the workload API may wait half a minute for a webhook. Meanwhile nobody knows whether drain
//! works, so such a message is undecided, until such messages have gone on for longer than any request may take.

use std::time::Duration;

use offramp::drain::v1::{DrainHealth, DrainResponse, DrainStage};

use super::Sign;

const LONGEST_UNDECIDED: Duration = Duration::from_secs(45);

/// What one stream has said so far.
#[derive(Default)]
pub(super) struct Stream {
    /// What its last message showed, taken by itself.
    last: Option<Sign>,
    pods_removed: usize,
    /// How long its messages have been undecided, with no pod removed.
    undecided_for: Duration,
}

impl Stream {
    pub(super) fn has_spoken(&self) -> bool {
        self.last.is_some()
    }

    /// `took` is the time since the previous message.
    pub(super) fn judge(&mut self, progress: &DrainResponse, took: Duration) -> Sign {
        let sign = match (progress.stage(), progress.health()) {
            (DrainStage::Drained, _) => Sign::Working,
            (_, DrainHealth::WaitingForApi) => Sign::Undecided,
            (DrainStage::Unspecified | DrainStage::Cordoned, _) => Sign::NotWorking,
            (_, DrainHealth::Working) if !progress.blockers.is_empty() => Sign::Working,
            _ => Sign::NotWorking,
        };
        let has_removed_pod = progress.removed.len() > self.pods_removed;
        self.pods_removed = progress.removed.len();
        self.undecided_for = match self.last.replace(sign) {
            Some(Sign::Undecided) if !has_removed_pod => self.undecided_for + took,
            _ => Duration::ZERO,
        };
        match sign {
            Sign::NotWorking if !progress.api_reached => Sign::Unreachable,
            _ if !progress.api_reached => Sign::Undecided,
            Sign::Undecided if has_removed_pod => Sign::Working,
            Sign::Undecided if self.undecided_for >= LONGEST_UNDECIDED => Sign::NotWorking,
            sign => sign,
        }
    }

    /// For a stream that has spoken, and ends with no error. If streams could all end undecided, nobody would
    /// notice that drain does nothing.
    pub(super) fn judge_end(&self) -> Sign {
        match self.last {
            Some(Sign::Undecided) => Sign::NotWorking,
            _ => Sign::Undecided,
        }
    }
}
