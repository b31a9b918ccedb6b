//! The terms of a Machine's drain, from its own settings and its Cluster's. One that cannot be understood is ignored.

use std::time::Duration;

use offramp::Blocker;
use offramp::drain::v1::{DrainOptions, DrainSettings, SurgeMode};
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::is_true;
use offramp_kinds::marks::{self, surge, withdrawal};
use offramp_kinds::records::{Clocks, Outcome, RemovalStatus, Step};

use super::{View, targets};
use crate::node_drain::Terms;

type Setting<T> = Result<Option<T>, Box<Blocker>>;

pub(super) fn of(view: &View, status: &RemovalStatus) -> Terms {
    let timed_out = |step| status.outcome(step) == Some(Outcome::TimedOut);
    let timeout = |of: fn(&Machine) -> Option<Duration>| Some(of(view.machine()?)?.into());
    let options = DrainOptions {
        leave_remaining_pods: timed_out(Step::Drain),
        skip_volume_wait: timed_out(Step::VolumeWait)
            || view.has_annotation(capi::EXCLUDE_VOLUME_WAIT),
        override_pdbs_after: usable(hard_deadline(view)),
        surge: surge_mode(view)
            .ok()
            .flatten()
            .unwrap_or(SurgeMode::Never)
            .into(),
        surge_timeout: usable(of_cluster(view, surge::TIMEOUT)),
        withdraw_wait: of_cluster(view, withdrawal::WAIT)
            .ok()
            .flatten()
            .map(Into::into),
        ..capi::drain_options()
    };
    let settings = DrainSettings {
        drain_timeout: timeout(Machine::drain_timeout),
        volume_timeout: timeout(Machine::volume_timeout),
        load_balancer_wait: usable(of_cluster(view, marks::LOAD_BALANCER_WAIT)),
        postpone_stop_last: targets::is_ahead(view, status),
    };
    Terms {
        options,
        settings: Some(settings),
        cordon_only: false,
        for_maintenance: false,
        may_fence: view.cluster().is_some_and(|it| is_true(it, marks::FENCING)),
    }
}

/// For a Machine that is not deleted yet. Its Node still gets traffic, so the pods that stop last go on running.
pub(super) fn ahead(view: &View) -> Terms {
    let Terms { options, .. } = of(view, &RemovalStatus::default());
    Terms {
        options: DrainOptions {
            override_pdbs_after: None,
            ..options
        },
        settings: Some(DrainSettings {
            postpone_stop_last: true,
            ..DrainSettings::default()
        }),
        for_maintenance: true,
        ..Terms::default()
    }
}

pub(super) fn target_wait(view: &View) -> Option<Duration> {
    of_cluster(view, marks::WAIT_FOR_TARGETS)
        .ok()?
        .filter(|it| !it.is_zero())
}

/// Whether a drain that has `used` this much would be past a timeout or the hard deadline.
pub(super) fn are_used_up(view: &View, used: Clocks) -> bool {
    let is_past = |seconds: u32, limit: Option<Duration>| {
        limit.is_some_and(|it| !it.is_zero() && it.as_secs() <= seconds.into())
    };
    is_past(
        used.drain_seconds,
        view.machine().and_then(Machine::drain_timeout),
    ) || is_past(used.drain_seconds, hard_deadline(view).ok().flatten())
        || is_past(
            used.volume_wait_seconds,
            view.machine().and_then(Machine::volume_timeout),
        )
}

/// Whether a timeout or a hard deadline is set.
pub(super) fn have_time_limit(view: &View) -> bool {
    let has_timeout = |it: &Machine| it.drain_timeout().or(it.volume_timeout()).is_some();
    view.machine().is_some_and(has_timeout) || usable(hard_deadline(view)).is_some()
}

pub(super) fn has_own_deadline(view: &View) -> bool {
    usable(marks::hard_deadline(None, view.machine())).is_some()
}

pub(super) fn ignored(view: &View) -> impl Iterator<Item = Blocker> {
    let waits = [
        marks::LOAD_BALANCER_WAIT,
        marks::WAIT_FOR_TARGETS,
        surge::TIMEOUT,
        withdrawal::WAIT,
    ];
    let waits = waits.map(|it| of_cluster(view, it).err());
    ignored_remedies(view).chain(waits.into_iter().flatten().map(|it| *it))
}

/// Those of the ignored settings that might have ended a wait for pods.
pub(super) fn ignored_remedies(view: &View) -> impl Iterator<Item = Blocker> {
    let problems = [hard_deadline(view).err(), surge_mode(view).err()];
    problems.into_iter().flatten().map(|it| *it)
}

fn hard_deadline(view: &View) -> Setting<Duration> {
    marks::hard_deadline(view.cluster(), view.machine())
}

/// The Machine's annotation wins over the Cluster's.
fn surge_mode(view: &View) -> Setting<SurgeMode> {
    let of_machine = view.machine().and_then(surge::mode);
    let mode = of_machine.or_else(|| surge::mode(view.cluster()?));
    mode.transpose()
}

fn of_cluster(view: &View, annotation: &str) -> Setting<Duration> {
    let cluster = view.cluster();
    cluster.map_or(Ok(None), |it| marks::duration(it, annotation))
}

/// None if the annotation is absent, zero or invalid.
fn usable(setting: Setting<Duration>) -> Option<offramp::Duration> {
    setting.ok()?.filter(|it| !it.is_zero()).map(Into::into)
}
