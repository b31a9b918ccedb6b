//! One call of Drain or StreamDrain: decide and act on every change, until the Node is empty or the time is up.
//!
//! This file connects, and starts afresh after an outage. `work` is the loop in between, `writes` keeps the
//! requests under way, and `answer` says where things stand.

mod answer;
mod end_surges;
mod wait_spans;
mod work;
mod writes;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use offramp::drain::v1::{
    DrainHealth, DrainRequest, DrainResponse, DrainStage, DrainTarget, InstanceProof, PlannedPod,
    RemovalMethod, RemovedPod,
};
use offramp::{ErrorReason, Failure};
use offramp_clusters::api_timed_out;
use offramp_kinds::{marks::maintenance, node::NodeExt, time};
use offramp_runtime::{Progress, Stop};
use tokio::task::JoinSet;

pub(crate) use self::end_surges::end_surges;
use self::wait_spans::WaitSpans;
use crate::act::{self, Effect};
use crate::decide::{Decision, Memory, NodeChange, NodeWrite};
use crate::explain::WaitTimes;
use crate::read::{Observation, Observer, PeerWatches};
use crate::request::{self, Clock, Management, Policy, Purpose, Subject, management_too_slow};

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// A stream that has had no view for this long ends, because another replica may have a better link.
const LONGEST_OUTAGE: Duration = Duration::from_secs(10);

pub(crate) async fn drain(
    management: &Management,
    request: DrainRequest,
    stop: Stop,
    progress: Option<Progress<DrainResponse>>,
) -> Result<DrainResponse, Failure> {
    let mut run = Run::new(request, progress)?;
    run.publish_quietly();
    run.run_until(management, stop).await
}

#[derive(Default)]
struct Run {
    target: DrainTarget,
    policy: Policy,
    proof: Option<InstanceProof>,
    cordon_only: bool,
    is_for_maintenance: bool,
    has_settings: bool,
    progress: Option<Progress<DrainResponse>>,

    clock: Clock,
    memory: Memory,
    wait_times: WaitTimes,
    writes: JoinSet<writes::FinishedWrite>,
    removed: Vec<RemovedPod>,
    losses: Vec<PlannedPod>,
    latest: Option<(Observation, Decision)>,
    /// The final stage, `Cordoned` or `Drained`. Set only once it is confirmed.
    end: Option<DrainStage>,
    volumes_gone: Option<Timestamp>,
    /// The API server lists a pod that the watch has not shown.
    is_watch_behind: bool,
    /// Why the last attempt failed. The next observation clears it.
    outage: Option<Failure>,
    management_reached: bool,
    api_reached: bool,
    /// When the view was last known to be current, or the call began.
    last_view: Timestamp,
    /// The health at the last `publish`. It decides how the time since `counted_until` is booked.
    last_health: DrainHealth,
    counted_until: Timestamp,
    peers: PeerWatches,
    wait_spans: WaitSpans,
}

impl Run {
    fn new(
        request: DrainRequest,
        progress: Option<Progress<DrainResponse>>,
    ) -> Result<Self, Failure> {
        let clock = Clock::start(request.caller_time)?;
        let now = clock.now();
        let mut policy = Policy::new(request.options.unwrap_or_default())?;
        policy.announced = request.announce_forcing.then_some(request.announced);
        policy.surge.must_announce = request.announce_surge;
        if let Some(settings) = &request.settings {
            policy.apply_settings(settings)?;
            policy
                .load_balancer_wait
                .take_if(|_| request.for_maintenance);
        }
        Ok(Self {
            target: request::validate(request.target)?,
            policy,
            proof: request.fence,
            cordon_only: request.cordon_only,
            is_for_maintenance: request.for_maintenance,
            has_settings: request.settings.is_some(),
            progress,
            clock,
            wait_times: WaitTimes::resume(request.checkpoint.as_ref(), now)?,
            memory: Memory::resume(request.checkpoint, now)?,
            last_view: now,
            last_health: DrainHealth::WaitingForApi,
            counted_until: now,
            ..Self::default()
        })
    }

    /// Drains until it is done or `stop` comes. Writes that are still under way then get a moment to finish, so that
    /// the answer can report them.
    async fn run_until(
        &mut self,
        management: &Management,
        stop: Stop,
    ) -> Result<DrainResponse, Failure> {
        let outcome = stop.before(self.retry_until_done(management)).await;
        let _ = tokio::time::timeout(stop.settling(), self.await_writes()).await;
        self.conclude(outcome.unwrap_or(Ok(())))
    }

    /// Starts afresh after each outage, which also picks up a rotated kubeconfig.
    async fn retry_until_done(&mut self, management: &Management) -> Result<(), Failure> {
        loop {
            let failure = match Box::pin(self.attempt(management)).await {
                Ok(work::LoopExit::Done) => return Ok(()),
                Ok(work::LoopExit::KubeconfigChanged) => continue,
                Err(failure) => failure,
            };
            // Credentials that worked a moment ago may have been rotated.
            let may_have_expired = failure.reason == ErrorReason::CredentialsRejected
                && self.api_reached
                && self.outage.is_none();
            if !failure.is_transient() && !may_have_expired {
                return Err(failure);
            }
            self.outage = Some(failure);
            if self.progress.is_some()
                && time::elapsed(self.last_view, self.clock.now()) >= LONGEST_OUTAGE
            {
                return Ok(());
            }
            self.publish();
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn attempt(&mut self, management: &Management) -> Result<work::LoopExit, Failure> {
        let prepared = Subject::prepare(management, &self.target, self.purpose()).await?;
        self.management_reached = true;
        if self.policy.only_ends_surges {
            tokio::time::sleep(end_surges::TIME_FOR_LAST_WRITES).await;
        }
        // Start the watches now, so that on a slow link their first lists overlap the read of the Node.
        let mut early_observer = None;
        if !self.cordon_only && !self.target.node.is_empty() {
            early_observer =
                Some(Observer::start(prepared.workload.clone(), &self.target.node).await);
        }
        let subject = prepared.find_node(management, &self.target).await?;
        self.api_reached = true;
        self.check_still_out(&subject.node)?;
        self.apply_subject(&subject)?;
        if self.cordon_only {
            self.outage = None;
            self.publish_quietly();
            if !subject.node.is_cordoned() {
                Box::pin(self.cordon(&subject)).await?;
            }
            self.end = Some(DrainStage::Cordoned);
            return Ok(work::LoopExit::Done);
        }
        self.publish_quietly();
        let observer = match early_observer {
            Some(observer) => observer,
            None => Observer::start(subject.workload.clone(), &self.target.node).await,
        };
        Box::pin(self.work(management, subject, observer)).await
    }

    /// Repeats the cordon for as long as admission refuses it.
    async fn cordon(&mut self, Subject { workload, node, .. }: &Subject) -> Result<(), Failure> {
        let mut write = NodeWrite::new(NodeChange::Cordon, self.clock.now());
        while let Some(refusal) =
            act::change_node(workload, node, write.change, Effect::Real).await?
        {
            write.refusal = Some(refusal);
            self.memory.node_write = Some(write.clone());
            self.publish();
            tokio::time::sleep(writes::REPEAT_PATCH_AFTER).await;
        }
        Ok(())
    }

    fn check_still_out(&self, node: &Node) -> Result<(), Failure> {
        if !self.is_for_maintenance || (node.is_cordoned() && node.has_taint(&maintenance::taint()))
        {
            return Ok(());
        }
        let message = format!("Node {} is not out for maintenance", node.name_any());
        Err(Failure::new(ErrorReason::TargetMismatch, message)
            .with_remedy("Mark it as draining first."))
    }

    fn purpose(&self) -> Purpose {
        if self.policy.only_ends_surges {
            return Purpose::EndSurges;
        }
        // `DrainWithSettings` may reuse another call's read of the Cluster. Whether the Cluster allows fencing must
        // be read afresh, so a call with a proof does not use that purpose.
        if self.has_settings && self.proof.is_none() {
            Purpose::DrainWithSettings
        } else {
            Purpose::Drain
        }
    }

    fn apply_subject(&mut self, subject: &Subject) -> Result<(), Failure> {
        let (node, cluster) = (&subject.node, subject.cluster.as_ref());
        // After an outage the name must still lead to the same instance.
        self.target.node = node.name_any();
        node.provider_id().clone_into(&mut self.target.provider_id);
        if let Some(proof) = self.proof.take() {
            // The proof was dated by a service's clock, not by the caller's. So it is checked against this replica's
            // clock, and the time that it has left is carried over to the call's clock.
            let now = Timestamp::now();
            let until = request::check_proof(&proof, cluster, node.provider_id(), now)?;
            self.policy.fence_until =
                Some(time::later(self.clock.now(), time::elapsed(now, until)));
        }
        self.policy
            .surge
            .apply_subject(subject, &self.target, self.has_settings);
        if !self.has_settings {
            self.policy.load_balancer_wait = subject
                .load_balancer_wait()
                .filter(|_| subject.is_leaving());
        }
        Ok(())
    }

    fn conclude(&mut self, outcome: Result<(), Failure>) -> Result<DrainResponse, Failure> {
        if let Err(failure) = outcome {
            // Forced pods must reach the caller's record, and an error cannot carry them. So if there are any, the
            // failure becomes a blocker in the answer. The next call meets the same error.
            let is_forced = |it: &RemovedPod| it.method() != RemovalMethod::Evicted;
            if !self.removed.iter().any(is_forced) {
                return Err(failure);
            }
            self.outage = Some(failure);
        } else if self.outage.is_none() && !self.management_reached {
            return Err(management_too_slow());
        } else if self.outage.is_none() && !self.api_reached && self.progress.is_none() {
            self.outage = Some(api_timed_out());
        }
        // An unreachable workload API is a blocker in the answer. Any other outage is an error, unless pods were
        // removed, which the caller must hear of.
        match self.outage.clone() {
            Some(outage)
                if outage.reason != ErrorReason::ApiUnreachable && self.removed.is_empty() =>
            {
                Err(outage)
            }
            _ => {
                self.count_time();
                Ok(self.answer())
            }
        }
    }
}
