//! Showing blockers. Pods that one cause holds are shown together.

use jiff::Timestamp;
use offramp::{Blocker, ObjectRef, text};
use offramp_kinds::{records::condition, time};

use crate::page::Page;

const GROUPS_SHOWN: usize = 10;

pub(crate) fn age(since: Timestamp, now: Timestamp) -> String {
    time::brief(time::elapsed(since, now))
}

/// Groups the blockers that have the same reason, owner and message, in the order of their first appearance.
pub(crate) fn grouped(blockers: &[Blocker]) -> Vec<Vec<&Blocker>> {
    let mut groups: Vec<Vec<&Blocker>> = Vec::new();
    for blocker in blockers {
        let same = |first: &&Blocker| {
            (first.reason, &first.owner, &first.message)
                == (blocker.reason, &blocker.owner, &blocker.message)
        };
        match groups
            .iter_mut()
            .find(|group| group.first().is_some_and(same))
        {
            Some(group) => group.push(blocker),
            None => groups.push(vec![blocker]),
        }
    }
    groups
}

/// `Pod shop/web-1 and 2 more, of Deployment web`.
pub(crate) fn subjects(group: &[&Blocker]) -> String {
    let objects: Vec<&ObjectRef> = group
        .iter()
        .filter_map(|blocker| blocker.object.as_ref())
        .collect();
    match group.first().and_then(|blocker| blocker.owner.as_ref()) {
        Some(owner) => format!(
            "{}, of {} {}",
            text::capped_list(&objects, 1),
            owner.kind,
            owner.name
        ),
        None => text::capped_list(&objects, 1),
    }
}

/// The blocked object and the message, as one line.
pub(crate) fn why(blocker: &Blocker) -> String {
    format!("{}: {}", subjects(&[blocker]), blocker.message)
}

/// `BudgetSpent (waiting can help, for 2m)`. With no `now`, the age is not shown.
pub(crate) fn heading(blocker: &Blocker, now: Option<Timestamp>) -> String {
    let outlook = condition::outlook(blocker.waiting_can_help);
    let since = blocker.since.and_then(time::from_proto).zip(now);
    let age = since.map_or(String::new(), |(since, now)| {
        format!(", for {}", age(since, now))
    });
    let due = blocker.delete_time.and_then(time::from_proto).zip(now);
    let due = due.map_or(String::new(), |(due, now)| {
        format!(", deleted in {}", self::age(now, due))
    });
    format!("{} ({outlook}{age}{due})", blocker.reason().label())
}

/// `count` is the total, including the blockers that the service cut from its list.
/// With no `now`, ages are not shown.
pub(crate) fn render(page: &mut Page, blockers: &[Blocker], count: usize, now: Option<Timestamp>) {
    let groups = grouped(blockers);
    let shown = &groups[..groups.len().min(GROUPS_SHOWN)];
    for group in shown {
        let Some(first) = group.first() else { continue };
        page.hanging("  ", &heading(first, now));
        page.hanging("    what:   ", &subjects(group));
        page.hanging("    why:    ", &first.message);
        page.remedy("    remedy: ", &first.remedy);
    }
    let more = count.saturating_sub(shown.iter().map(Vec::len).sum());
    if more > 0 {
        page.hanging("  ", &format!("and {more} more"));
    }
}
