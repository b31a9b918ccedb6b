//! One call at a time, with a pause before the next of its kind.

use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use crate::Clock;

pub(crate) const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// `Purpose` is an enum that says what a call is for. If that changes during the call, its answer would be misread, so
/// the call is cancelled.
pub(crate) struct Caller<Purpose> {
    /// The call under way, and the uptime at which it began or last sent a message.
    under_way: Option<(Purpose, Duration)>,
    /// No call of this kind starts before the uptime `due`.
    last_kind: Option<Discriminant<Purpose>>,
    due: Duration,
}

impl<Purpose> Default for Caller<Purpose> {
    fn default() -> Self {
        Self {
            under_way: None,
            last_kind: None,
            due: Duration::ZERO,
        }
    }
}

impl<Purpose: Clone + PartialEq> Caller<Purpose> {
    pub(crate) fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    pub(crate) fn is_calling(&self, purpose: &Purpose) -> bool {
        self.under_way.as_ref().is_some_and(|(it, _)| it == purpose)
    }

    /// Returns the call that is to be cancelled.
    pub(crate) fn cancel_unless(&mut self, wanted: Option<&Purpose>) -> Option<Purpose> {
        let cancelled = self.under_way.take_if(|(it, _)| Some(&*it) != wanted);
        cancelled.map(|(purpose, _)| purpose)
    }

    pub(crate) fn is_due(&self, wanted: &Purpose, clock: &Clock) -> bool {
        let is_paused = self.last_kind == Some(discriminant(wanted)) && clock.uptime() < self.due;
        !self.is_under_way() && !is_paused
    }

    pub(crate) fn start(&mut self, purpose: Purpose, clock: &Clock) {
        self.last_kind = Some(discriminant(&purpose));
        self.under_way = Some((purpose, clock.uptime()));
        self.due = Duration::ZERO;
    }

    /// For a message of a stream: the call's purpose, and the time since its start or its previous message. None if no
    /// call is under way, in which case the message is to be ignored.
    pub(crate) fn lap(&mut self, clock: &Clock) -> Option<(Purpose, Duration)> {
        let (purpose, since) = self.under_way.as_mut()?;
        let took = clock.uptime() - std::mem::replace(since, clock.uptime());
        Some((purpose.clone(), took))
    }

    /// Like `lap`, for the answer that ends the call.
    pub(crate) fn finish(&mut self, clock: &Clock) -> Option<(Purpose, Duration)> {
        let (purpose, since) = self.under_way.take()?;
        Some((purpose, clock.uptime() - since))
    }

    pub(crate) fn pause(&mut self, pause: Duration, clock: &Clock) {
        self.due = clock.uptime() + pause.mul_f64(1.0 + clock.jitter() / 2.0);
    }

    pub(crate) fn end_pause_within(&mut self, longest: Duration, clock: &Clock) {
        self.due = self.due.min(clock.uptime() + longest);
    }

    /// The uptime at which the pause ends.
    pub(crate) fn due(&self) -> Duration {
        self.due
    }
}
