//! One Cluster's queue: which removals have a slot to drain in, and whose turn is next.
//!
//! The queue stores nothing of its own. Each removal says where it stands, and works that out from its
//! record, so a new leader comes to the same queue. It guarantees:
//!
//! 1. A slot is granted only while fewer removals than the limit have one, or may have one.
//! 2. Slots go by deletion time, then by name.
//!
//! It assumes that every removal with an unfinished record has joined before any slot is asked for.

use std::collections::BTreeMap;

use jiff::Timestamp;

/// A removal's place in the order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub deleted: Timestamp,
    pub machine: String,
}

/// What a removal tells the queue about itself. A slot is the right to drain, and the Cluster's limit says how many
/// there are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// Its record has not been read, so an earlier leader may have begun its drain.
    Unknown,
    Waiting,
    HasSlot,
    /// It has no slot and wants none.
    Aside,
}

/// The queue's answer to one removal.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Turn {
    #[default]
    Unknown,
    Granted,
    Waiting {
        /// How many waiting removals come first.
        ahead: usize,
        slots: usize,
        /// The Machines that have the slots. They are listed only for the first in the queue.
        holders: Vec<String>,
    },
}

#[derive(Debug, Default)]
pub struct Queue {
    /// By the Machine's UID.
    members: BTreeMap<String, (Ticket, Standing)>,
}

impl Queue {
    /// A removal that has joined before keeps its standing, and takes the earlier of its tickets.
    pub fn join(&mut self, uid: &str, ticket: Ticket) {
        let member = self.members.entry(uid.to_owned());
        let (earliest, _) = member.or_insert((ticket.clone(), Standing::Unknown));
        *earliest = ticket.min(earliest.clone());
    }

    pub fn leave(&mut self, uid: &str) {
        self.members.remove(uid);
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Returns true if the standing has changed. The first in the queue should then ask again.
    pub fn set_standing(&mut self, uid: &str, standing: Standing) -> bool {
        let Some((_, current)) = self.members.get_mut(uid) else {
            return false;
        };
        let has_changed = *current != standing;
        *current = standing;
        has_changed
    }

    /// The UID of the removal whose turn is next.
    pub fn first(&self) -> Option<&str> {
        let first = self.members_with(Standing::Waiting).min();
        first.map(|(_, uid)| uid)
    }

    /// A slot that is granted is taken at once, so that no other removal can be granted the same one.
    pub fn ask(&mut self, uid: &str, slots: usize) -> Turn {
        let ticket = match self.members.get(uid) {
            Some((ticket, Standing::Waiting)) => ticket,
            _ => return Turn::Unknown,
        };
        let waiting = self.members_with(Standing::Waiting);
        let ahead = waiting.filter(|other| *other < (ticket, uid)).count();
        let taken = self.members_with(Standing::HasSlot).count()
            + self.members_with(Standing::Unknown).count();
        if taken + ahead < slots {
            self.set_standing(uid, Standing::HasSlot);
            return Turn::Granted;
        }
        let mut holders = Vec::new();
        if ahead == 0 {
            let with_slot = self.members_with(Standing::HasSlot);
            holders.extend(with_slot.map(|(ticket, _)| ticket.machine.clone()));
        }
        Turn::Waiting {
            ahead,
            slots,
            holders,
        }
    }

    fn members_with(&self, wanted: Standing) -> impl Iterator<Item = (&Ticket, &str)> {
        self.members
            .iter()
            .filter(move |(_, (_, standing))| *standing == wanted)
            .map(|(uid, (ticket, _))| (ticket, uid.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each Machine's UID is its name.
    fn queue(members: &[(&str, i64, Standing)]) -> Queue {
        let mut queue = Queue::default();
        for (name, deleted, standing) in members {
            let ticket = Ticket {
                deleted: Timestamp::from_second(*deleted).unwrap(),
                machine: (*name).to_owned(),
            };
            queue.join(name, ticket);
            queue.set_standing(name, *standing);
        }
        queue
    }

    #[test]
    fn slots_go_by_deletion_time_and_then_by_name_whoever_asks_first() {
        let mut queue = queue(&[
            ("a", 2, Standing::Waiting),
            ("b", 2, Standing::Waiting),
            ("c", 1, Standing::Waiting),
            ("held", 0, Standing::Aside),
        ]);
        assert_eq!(queue.first(), Some("c"));
        assert!(matches!(queue.ask("b", 2), Turn::Waiting { ahead: 2, .. }));
        assert_eq!(queue.ask("a", 2), Turn::Granted);
        assert_eq!(queue.ask("c", 2), Turn::Granted);
        let expected = Turn::Waiting {
            ahead: 0,
            slots: 2,
            holders: vec!["a".into(), "c".into()],
        };
        assert_eq!(queue.ask("b", 2), expected);
        queue.leave("a");
        assert_eq!(queue.ask("b", 2), Turn::Granted);
    }

    #[test]
    fn a_removal_whose_record_is_unread_counts_as_draining() {
        let mut queue = queue(&[("a", 1, Standing::Waiting), ("b", 2, Standing::Unknown)]);
        assert_ne!(queue.ask("a", 1), Turn::Granted);
        queue.set_standing("b", Standing::Waiting);
        assert_eq!(queue.ask("a", 1), Turn::Granted);
    }
}
