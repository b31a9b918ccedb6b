//! Surge's settings for one drain, from the request, the Machine and the Cluster.

use std::time::Duration;

use offramp::ObjectRef;
use offramp::drain::v1::{DrainTarget, SurgeMode};
use offramp_kinds::marks::{surge, withdrawal};
use offramp_kinds::reference;

use crate::request::{Subject, duration_setting};

#[derive(Clone, Debug)]
pub(crate) struct SurgePolicy {
    /// For Deployments that have no mode of their own. The error says which annotation is invalid.
    pub mode: Result<SurgeMode, String>,
    pub timeout: Duration,
    /// For Deployments that have no wait of their own.
    pub withdraw_wait: Duration,
    pub switch: SurgeSwitch,
    /// The caller wants to be told before the first pod is isolated.
    pub must_announce: bool,
    /// Set for the preview of a drain that cannot surge, such as Cluster API's own.
    pub is_ruled_out: bool,
    requested_mode: Option<SurgeMode>,
    requested_timeout: Option<Duration>,
    requested_withdraw_wait: Option<Duration>,
}

/// What the reader of a blocker can annotate to turn surge on.
#[derive(Clone, Debug)]
pub(crate) enum SurgeSwitch {
    /// The request names a Cluster, and the Node's Machine is known.
    Machine(ObjectRef),
    /// The request names no Cluster, so the reader is looking at the Deployment's own cluster.
    Deployment,
    /// The request names a Cluster, but no Machine is known. The reader is looking at the management cluster, and the
    /// Deployment is in the workload cluster.
    DeploymentElsewhere,
}

impl Default for SurgePolicy {
    fn default() -> Self {
        Self::new(None, None)
    }
}

impl SurgePolicy {
    pub(crate) fn new(mode: Option<SurgeMode>, timeout: Option<Duration>) -> Self {
        Self {
            mode: Ok(mode.unwrap_or(SurgeMode::Never)),
            timeout: timeout.unwrap_or(surge::DEFAULT_TIMEOUT),
            switch: SurgeSwitch::Deployment,
            must_announce: false,
            is_ruled_out: false,
            requested_mode: mode,
            requested_timeout: timeout,
            withdraw_wait: withdrawal::DEFAULT_WAIT,
            requested_withdraw_wait: None,
        }
    }

    pub(crate) fn with_withdraw_wait(self, wait: Option<Duration>) -> Self {
        Self {
            withdraw_wait: wait.unwrap_or(self.withdraw_wait),
            requested_withdraw_wait: wait,
            ..self
        }
    }

    /// With `has_settings`, the caller has sent what the annotations of the Machine and the Cluster say.
    pub(crate) fn apply_subject(
        &mut self,
        subject: &Subject,
        target: &DrainTarget,
        has_settings: bool,
    ) {
        let Some(cluster) = &subject.cluster else {
            return;
        };
        let named = target
            .machine
            .as_ref()
            .map(|machine| ObjectRef::new("Machine", cluster.to_ref().namespace, &machine.name));
        let machine = named.or_else(|| subject.machine.as_ref().map(reference));
        self.switch = machine.map_or(SurgeSwitch::DeploymentElsewhere, SurgeSwitch::Machine);
        if has_settings {
            return;
        }
        let of_machine = subject.machine.as_ref().and_then(surge::mode);
        let mode = of_machine
            .or(self.requested_mode.map(Ok))
            .or_else(|| surge::mode(cluster));
        self.mode = mode
            .unwrap_or(Ok(SurgeMode::Never))
            .map_err(|blocker| blocker.message);
        let of_cluster = duration_setting(cluster, surge::TIMEOUT);
        let timeout = self
            .requested_timeout
            .or(of_cluster.filter(|it| !it.is_zero()));
        self.timeout = timeout.unwrap_or(surge::DEFAULT_TIMEOUT);
        let wait = self
            .requested_withdraw_wait
            .or_else(|| duration_setting(cluster, withdrawal::WAIT));
        self.withdraw_wait = wait.unwrap_or(withdrawal::DEFAULT_WAIT);
    }
}
