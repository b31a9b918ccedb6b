//! The message of offramp's condition on a Machine: a line for each of the top blockers.
//!
//! A user who may not read records has only this text, so [`read`] parses what [`write()`] produces. Change both together.

use offramp::{Blocker, BlockerReason, ObjectRef, text};

use super::{RemovalStatus, StoredBlocker};

const SHOWN: usize = 3;
const REMEDY: &str = ". Remedy: ";

/// The words that say whether a person has to do something about a blocker.
pub fn outlook(waiting_can_help: bool) -> &'static str {
    if waiting_can_help {
        "waiting can help"
    } else {
        "needs action"
    }
}

/// For an Event or a log, where one line cannot carry every remedy.
pub fn describe_briefly(blocker: &StoredBlocker) -> String {
    describe(blocker, &text::first_remedy(&blocker.remedy))
}

fn describe(blocker: &StoredBlocker, remedy: &str) -> String {
    let message = blocker.message.trim_end_matches('.');
    format!(
        "{}: {message}{REMEDY}{remedy}",
        ObjectRef::from(&blocker.object)
    )
}

pub fn write(status: &RemovalStatus) -> String {
    let line = |blocker: &StoredBlocker| {
        let outlook = outlook(blocker.waiting_can_help);
        let described = describe(blocker, &blocker.remedy);
        format!("* {} ({outlook}): {described}", blocker.reason)
    };
    let mut lines: Vec<_> = status.blockers.iter().take(SHOWN).map(line).collect();
    let more = (status.blocker_count as usize).saturating_sub(lines.len());
    if more > 0 {
        lines.push(format!("* and {more} more"));
    }
    lines.join("\n")
}

/// The blockers that a message shows, and how many there are in all. For display only.
pub fn read(message: &str) -> (Vec<Blocker>, usize) {
    let blockers: Vec<_> = message.lines().filter_map(read_line).collect();
    let more = message.lines().find_map(|line| {
        line.strip_prefix("* and ")?
            .strip_suffix(" more")?
            .parse()
            .ok()
    });
    let count = blockers.len().saturating_add(more.unwrap_or(0));
    (blockers, count)
}

fn read_line(line: &str) -> Option<Blocker> {
    let (reason, rest) = line.strip_prefix("* ")?.split_once(" (")?;
    let (shown_outlook, rest) = rest.split_once("): ")?;
    let (object, rest) = rest.split_once(": ")?;
    // A name can hold the separator too. In the remedy it then stands inside a command, before an odd number of backticks.
    let is_outside_commands = |at: &usize| rest[*at..].matches('`').count().is_multiple_of(2);
    let mut separators = rest.rmatch_indices(REMEDY).map(|(at, _)| at);
    let (message, remedy) = rest.split_at(separators.find(is_outside_commands)?);
    let remedy = remedy.strip_prefix(REMEDY)?;
    let (kind, path) = object.split_once(' ')?;
    let (namespace, name) = path.split_once('/').unwrap_or(("", path));
    let blocker = Blocker::lasting(
        BlockerReason::from_label(reason),
        ObjectRef::new(kind, namespace, name),
        message,
    );
    Some(Blocker {
        waiting_can_help: shown_outlook == outlook(true),
        ..blocker.with_remedy(remedy)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_can_be_read() {
        let pod = ObjectRef::new("Pod", "shop", "web-1");
        let blocker = Blocker::passing(BlockerReason::BudgetSpent, pod, "spent: for (now)")
            .with_remedy("Wait, or run `kubectl delete pod 'a. Remedy: b'`");
        let status = RemovalStatus {
            blockers: vec![(&blocker).into(); 5],
            blocker_count: 40,
            ..RemovalStatus::default()
        };
        assert_eq!(read(&write(&status)), (vec![blocker; 3], 40));
    }
}
