//! How long `drain` tries for one Node.

use std::time::Duration;

use offramp::BlockerReason;
use offramp::drain::v1::{DrainResponse, SurgeState};

/// How long a drain gets by default, after the waits that have limits of their own.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Both count from the drain's start.
#[derive(Clone, Copy)]
pub(crate) enum TimeLimit {
    /// By `--timeout`. Zero is for ever.
    Given(Duration),
    Default(Duration),
}

impl TimeLimit {
    pub(super) fn left(self, elapsed: Duration) -> Duration {
        match self {
            Self::Given(Duration::ZERO) => Duration::MAX,
            Self::Given(limit) | Self::Default(limit) => limit.saturating_sub(elapsed),
        }
    }

    /// Annotations can ask for surge, and set its timeout, where no flag does. A surge that times out is undone, and its
    /// pod is then evicted. So the default limit moves on while an isolated pod waits, for its replacement or the proxies.
    pub(super) fn follow(&mut self, update: &DrainResponse, elapsed: Duration) {
        let is_isolated = |pod| {
            let mut surges = update.surges.iter();
            surges.any(|it| it.pod == pod && it.state() == SurgeState::Isolated)
        };
        let is_surging = update.blockers.iter().any(|it| {
            matches!(
                it.reason(),
                BlockerReason::WaitingForReplacement | BlockerReason::PodWithdrawn
            ) && is_isolated(it.object.clone())
        });
        if is_surging && let Self::Default(limit) = self {
            *limit = (elapsed + DEFAULT_TIMEOUT).max(*limit);
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp::drain::v1::SurgedPod;
    use offramp::{Blocker, ObjectRef};

    use super::*;

    #[test]
    fn only_the_default_limit_outlasts_the_wait_for_a_replacement() {
        use {BlockerReason::*, SurgeState::*, TimeLimit::*};
        let pod = |name| ObjectRef::new("Pod", "shop", name);
        let (default, given) = (Default(DEFAULT_TIMEOUT), Given(DEFAULT_TIMEOUT));
        // The limit, the state of the surge of "a", the blocker and its pod, and the seconds that are left after 590.
        let cases = [
            (
                "a replacement is awaited",
                default,
                Isolated,
                WaitingForReplacement,
                "a",
                600,
            ),
            (
                "--timeout stands",
                given,
                Isolated,
                WaitingForReplacement,
                "a",
                10,
            ),
            (
                "a longer default stands",
                Default(DEFAULT_TIMEOUT * 3),
                Isolated,
                WaitingForReplacement,
                "a",
                1210,
            ),
            (
                "the surge is undone",
                default,
                Undone,
                WaitingForReplacement,
                "a",
                10,
            ),
            (
                "the pod cannot be put back",
                default,
                Isolated,
                PodStillIsolated,
                "a",
                10,
            ),
            (
                "another pod waits its turn",
                default,
                Isolated,
                WaitingForReplacement,
                "b",
                10,
            ),
        ];
        for (name, mut limit, state, reason, blocked, left) in cases {
            let surge = SurgedPod {
                pod: Some(pod("a")),
                state: state.into(),
                ..SurgedPod::default()
            };
            let update = DrainResponse {
                surges: vec![surge],
                blockers: vec![Blocker::passing(reason, pod(blocked), "")],
                ..DrainResponse::default()
            };
            let elapsed = Duration::from_secs(590);
            limit.follow(&update, elapsed);
            assert_eq!(limit.left(elapsed).as_secs(), left, "{name}");
        }
    }
}
