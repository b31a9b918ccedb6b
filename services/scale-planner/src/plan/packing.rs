//! Finding the victims' pods a place on the Nodes that remain.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::costs::{Model, Mover};
use super::fit::{self, Amounts};

/// A pod, with the Machine that it started on.
type Guest<'m, 'a> = (usize, &'m Mover<'a>);

pub(super) struct Packing<'m, 'a> {
    model: &'m Model<'a>,
    room: Vec<Amounts>,
    open: Vec<bool>,
    /// By Node. They have to move again if it becomes a victim too.
    guests: HashMap<usize, Vec<Guest<'m, 'a>>>,
    /// Each search goes on from where the last one ended, which keeps a roomy cluster linear.
    cursor: usize,
}

pub(super) struct Move<'m, 'a> {
    pub stranded: Vec<Guest<'m, 'a>>,
    placed: Vec<usize>,
    closed: Vec<(usize, bool)>,
}

impl<'m, 'a> Packing<'m, 'a> {
    pub(super) fn new(model: &'m Model<'a>) -> Self {
        let (room, open) = model
            .nodes
            .iter()
            .map(|(node, room)| (*room, fit::takes_pods(node)))
            .unzip();
        Self {
            model,
            room,
            open,
            guests: HashMap::new(),
            cursor: 0,
        }
    }

    /// Victims cannot take each other's pods, so all are closed first. The order of `victims` does not matter.
    pub(super) fn remove(&mut self, victims: &[usize]) -> Move<'m, 'a> {
        let (mut outcome, mut homeless) = (
            Move {
                stranded: Vec::new(),
                placed: Vec::new(),
                closed: Vec::new(),
            },
            Vec::<Guest>::new(),
        );
        for (at, cost) in victims.iter().map(|at| (*at, &self.model.costs[*at])) {
            homeless.extend(cost.pods.iter().map(|mover| (at, mover)));
            if let Some(node) = cost.node {
                homeless.extend(self.guests.get(&node).into_iter().flatten());
                outcome
                    .closed
                    .push((node, std::mem::replace(&mut self.open[node], false)));
            }
        }
        // The choosy and the large first.
        homeless.sort_by_key(|(at, mover)| {
            (
                mover.volumes.is_empty(),
                !fit::is_constrained(mover.pod, &mover.volumes),
                Reverse(mover.requests),
                *at,
            )
        });
        for guest in homeless {
            match self.place(guest) {
                Some(node) => outcome.placed.push(node),
                None => outcome.stranded.push(guest),
            }
        }
        outcome
    }

    /// Only for the latest move.
    pub(super) fn undo(&mut self, outcome: Move<'m, 'a>) {
        for node in outcome.placed.into_iter().rev() {
            if let Some((_, mover)) = self.guests.get_mut(&node).and_then(Vec::pop) {
                fit::add(&mut self.room[node], &mover.requests);
            }
        }
        outcome
            .closed
            .into_iter()
            .for_each(|(node, was_open)| self.open[node] = was_open);
        self.cursor = 0;
    }

    fn place(&mut self, guest: Guest<'m, 'a>) -> Option<usize> {
        let mover = guest.1;
        let fits = |node: &usize| {
            self.open[*node]
                && fit::has_room(&self.room[*node], &mover.requests)
                && fit::admits(self.model.nodes[*node].0, mover.pod, &mover.volumes)
        };
        let node = (self.cursor..self.room.len())
            .chain(0..self.cursor)
            .find(fits)?;
        self.cursor = node;
        fit::subtract(&mut self.room[node], &mover.requests);
        self.guests.entry(node).or_default().push(guest);
        Some(node)
    }
}
