//! The message of offramp's condition on a Machine: a line for each of the top blockers.

use offramp::ObjectRef;

use super::{RemovalStatus, StoredBlocker};

const SHOWN: usize = 3;

/// The words that say whether a person has to do something about a blocker.
pub fn outlook(waiting_can_help: bool) -> &'static str {
    if waiting_can_help {
        "waiting can help"
    } else {
        "needs action"
    }
}

pub fn describe(blocker: &StoredBlocker) -> String {
    format!(
        "{}: {}. Remedy: {}",
        ObjectRef::from(&blocker.object),
        blocker.message.trim_end_matches('.'),
        blocker.remedy
    )
}

pub fn write(status: &RemovalStatus) -> String {
    let line = |blocker: &StoredBlocker| {
        let outlook = outlook(blocker.waiting_can_help);
        format!("* {} ({outlook}): {}", blocker.reason, describe(blocker))
    };
    let mut lines: Vec<_> = status.blockers.iter().take(SHOWN).map(line).collect();
    let more = (status.blocker_count as usize).saturating_sub(lines.len());
    if more > 0 {
        lines.push(format!("* and {more} more"));
    }
    lines.join("\n")
}

/// Whether a message says that a person is needed. Such a blocker is always the first. For display only.
pub fn needs_action(message: &str) -> bool {
    let (top, _) = message.split_once("): ").unwrap_or_default();
    top.ends_with(outlook(false))
}
