//! What a request allows, checked once at the edge.

use std::time::Duration;

use jiff::Timestamp;
use kube::core::Selector;
use offramp::drain::v1::{
    DrainOptions, DrainSettings, InstanceProof, InstanceState, RemovedPod, SurgeMode,
};
use offramp::{ErrorReason, Failure};
use offramp_disruption::{remedies::Reader, selector};
use offramp_kinds::{capi::Cluster, is_true, marks, time};

use crate::request::{SurgePolicy, SurgeSwitch, read_duration};

/// A stopped instance can be started again, so a proof does not last.
const PROOF_LIFE: Duration = Duration::from_secs(30);
const CLOCK_SKEW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub allow_pods_without_controller: bool,
    pub allow_local_data_loss: bool,
    pub grace_period: Option<u32>,
    pub pod_selector: Selector,
    /// The hard deadline, in working time. To meet it, pods that their budgets hold are deleted.
    pub override_after: Option<Duration>,
    pub skip_volume_wait: bool,
    pub leave_remaining_pods: bool,
    pub leave_returning_pods: bool,
    pub skip_wait_for_delete: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    pub volume_timeout: Option<Duration>,
    /// Set only for a Node whose Machine is deleting.
    pub load_balancer_wait: Option<Duration>,
    pub postpones_stop_last: bool,
    /// Until when the proof that the instance is off holds.
    pub fence_until: Option<Timestamp>,
    /// If set, only these pods may be forced: the caller has them on record.
    pub announced: Option<Vec<RemovedPod>>,
    pub surge: SurgePolicy,
    /// Set for EndSurges, which only evicts the isolated pods or returns them to their ReplicaSets.
    pub only_ends_surges: bool,
    /// With `only_ends_surges`: the pods stay isolated, and those that are withdrawn get their labels back.
    pub only_undoes_withdrawals: bool,
}

impl Policy {
    pub(crate) fn new(options: DrainOptions) -> Result<Self, Failure> {
        let pod_selector = selector::parse(&options.pod_selector);
        let mode = SurgeMode::try_from(options.surge)
            .map_err(|_| Failure::invalid(format!("{} is not a surge mode", options.surge)))?;
        let surge = SurgePolicy::new(
            Some(mode).filter(|mode| *mode != SurgeMode::Unspecified),
            read_limit("surge_timeout", options.surge_timeout)?,
        );
        let withdraw_wait = options
            .withdraw_wait
            .map(|it| read_duration("withdraw_wait", Some(it)));
        Ok(Self {
            surge: surge.with_withdraw_wait(withdraw_wait.transpose()?),
            allow_pods_without_controller: options.allow_pods_without_controller,
            allow_local_data_loss: options.allow_local_data_loss,
            grace_period: options.grace_period_seconds,
            pod_selector: pod_selector.map_err(|problem| {
                Failure::invalid(format!("the pod selector is invalid: {problem}"))
            })?,
            override_after: read_limit("override_pdbs_after", options.override_pdbs_after)?,
            skip_volume_wait: options.skip_volume_wait,
            leave_remaining_pods: options.leave_remaining_pods,
            skip_wait_for_delete: Some(Duration::from_secs(
                options.skip_wait_for_delete_seconds.into(),
            ))
            .filter(|after| !after.is_zero()),
            leave_returning_pods: options.leave_returning_pods,
            ..Self::default()
        })
    }

    pub(crate) fn apply_settings(&mut self, settings: &DrainSettings) -> Result<(), Failure> {
        self.drain_timeout = read_limit("drain_timeout", settings.drain_timeout)?;
        self.volume_timeout = read_limit("volume_timeout", settings.volume_timeout)?;
        self.load_balancer_wait = Some(read_duration(
            "load_balancer_wait",
            settings.load_balancer_wait,
        )?);
        self.postpones_stop_last = settings.postpone_stop_last;
        Ok(())
    }

    /// Whoever named a Cluster in the request is looking at the management cluster.
    pub(crate) fn reader(&self) -> Reader {
        match self.surge.switch {
            SurgeSwitch::Deployment => Reader::AtWorkloadCluster,
            _ => Reader::AtManagementCluster,
        }
    }

    /// The Node will not be used again.
    pub(crate) fn is_removal(&self) -> bool {
        self.load_balancer_wait.is_some()
    }
}

fn read_limit(
    what: &str,
    duration: Option<offramp::Duration>,
) -> Result<Option<Duration>, Failure> {
    Ok(Some(read_duration(what, duration)?).filter(|duration| !duration.is_zero()))
}

/// Returns the time at which the proof expires.
pub(crate) fn check_proof(
    proof: &InstanceProof,
    cluster: Option<&Cluster>,
    provider_id: &str,
    now: Timestamp,
) -> Result<Timestamp, Failure> {
    let refuse = |why: &str| {
        Err(Failure::new(
            ErrorReason::FencingRefused,
            format!("fencing is refused: {why}"),
        ))
    };
    if !cluster.is_some_and(|cluster| is_true(cluster, marks::FENCING)) {
        return refuse(&format!(
            "it needs a Cluster with the annotation {}: \"true\"",
            marks::FENCING
        ));
    }
    if provider_id.is_empty() || proof.provider_id != provider_id {
        return refuse("the proof is not about this Node's instance");
    }
    if !matches!(
        proof.state(),
        InstanceState::Stopped | InstanceState::Terminated
    ) {
        return refuse("the instance is neither stopped nor terminated");
    }
    let fresh = time::earlier(now, PROOF_LIFE)..=time::later(now, CLOCK_SKEW);
    match proof
        .observe_time
        .and_then(time::from_proto)
        .filter(|observed| fresh.contains(observed))
    {
        Some(observed) => Ok(time::later(observed, PROOF_LIFE)),
        None => refuse("the proof is not from the last 30 seconds"),
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;

    use super::*;

    #[test]
    fn only_an_opt_in_with_a_fresh_matching_proof_fences() {
        let now = Timestamp::from_second(1000).unwrap();
        let mut opted_in = Cluster::default();
        opted_in
            .annotations_mut()
            .insert(marks::FENCING.into(), "True".into());
        let proof = |id: &str, state: InstanceState, seconds| InstanceProof {
            provider_id: id.into(),
            state: state.into(),
            observe_time: Some(offramp::Timestamp { seconds, nanos: 0 }),
        };
        let good = proof("aws:///a/i-1", InstanceState::Stopped, 990);
        assert_eq!(
            check_proof(&good, Some(&opted_in), "aws:///a/i-1", now)
                .unwrap()
                .as_second(),
            1020
        );

        let refused = [
            (good.clone(), None),
            (good, Some(&Cluster::default())),
            (
                proof("aws:///a/i-10", InstanceState::Stopped, 990),
                Some(&opted_in),
            ),
            (
                proof("aws:///a/i-1", InstanceState::Running, 990),
                Some(&opted_in),
            ),
            (
                proof("aws:///a/i-1", InstanceState::Hibernated, 990),
                Some(&opted_in),
            ),
            (
                proof("aws:///a/i-1", InstanceState::Unspecified, 990),
                Some(&opted_in),
            ),
            (
                proof("aws:///a/i-1", InstanceState::Terminated, 969),
                Some(&opted_in),
            ),
            (
                proof("aws:///a/i-1", InstanceState::Terminated, 1100),
                Some(&opted_in),
            ),
        ];
        for (proof, cluster) in refused {
            let failure = check_proof(&proof, cluster, "aws:///a/i-1", now).unwrap_err();
            assert_eq!(failure.reason, ErrorReason::FencingRefused, "{proof:?}");
        }
    }
}
