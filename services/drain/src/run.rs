//! One call of Drain: decide and act on every change, until the Node is empty or the time is up.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use offramp::drain::v1::{
    DrainRequest, DrainResponse, DrainStage, DrainTarget, InstanceProof, RemovalMethod, RemovedPod,
};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{Mirror, Workload, Workloads, pods_on, silence};
use offramp_disruption::pod;
use offramp_kinds::{capi::Cluster, is_deleting, marks, node::NodeExt, reference, time};
use offramp_runtime::Stop;
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::act::{self, Effect};
use crate::decide::{Decision, NodeChange, Removal, decide};
use crate::explain::Explainer;
use crate::memory::{Memory, Refusal};
use crate::peers::{self, PeerReader};
use crate::policy::{self, Policy};
use crate::subject::{self, Subject};
use crate::{Live, observe::Observer, snapshot::Snapshot, wait_spans::WaitSpans};

/// How often the clock alone prompts a new decision. It sends no request.
const TICK: Duration = Duration::from_millis(250);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn management_too_slow() -> Failure {
    Failure::new(
        ErrorReason::ApiError,
        "the call ended before the management API answered",
    )
}

pub(crate) async fn drain(
    workloads: &Workloads,
    request: DrainRequest,
    stop: Stop,
    live: Option<Live>,
) -> Result<DrainResponse, Failure> {
    let mut run = Run {
        target: subject::validate(request.target)?,
        policy: Policy {
            announced: request.announce_forcing.then_some(request.announced),
            ..Policy::new(request.options.unwrap_or_default())?
        },
        memory: Memory::resume(request.checkpoint, Timestamp::now())?,
        proof: request.fence,
        cordon_only: request.cordon_only,
        live,
        ..Run::default()
    };
    let outcome = stop.before(run.persist(workloads)).await;
    let _ = tokio::time::timeout(stop.settling(), run.settle()).await;
    match (outcome, run.outage.clone()) {
        // What was forced must reach the caller's record. The next call meets the same error.
        (Some(Err(_)), _)
            if run
                .removed
                .iter()
                .any(|removed| removed.method() != RemovalMethod::Evicted) =>
        {
            Ok(run.answer())
        }
        (Some(Err(failure)), _) => Err(failure),
        // Only a silent workload API is an answer. And what was removed must reach the caller.
        (None, Some(outage))
            if outage.reason != ErrorReason::ApiUnreachable && run.removed.is_empty() =>
        {
            Err(outage)
        }
        _ => Ok(run.answer()),
    }
}

#[derive(Default)]
struct Run {
    target: DrainTarget,
    policy: Policy,
    proof: Option<InstanceProof>,
    cordon_only: bool,
    live: Option<Live>,

    memory: Memory,
    requests: JoinSet<(Removal, Result<Effect, Failure>)>,
    removed: Vec<RemovedPod>,
    latest: Option<(Snapshot, Decision)>,
    /// Set only once it is confirmed.
    end: Option<DrainStage>,
    /// What the call would have to report if it ended now.
    outage: Option<Failure>,
    api_reached: bool,
    peers: PeerReader,
    wait_spans: WaitSpans,
}

impl Run {
    /// Starts afresh after each outage, which also picks up a rotated kubeconfig.
    async fn persist(&mut self, workloads: &Workloads) -> Result<(), Failure> {
        self.outage = Some(management_too_slow());
        loop {
            let result = self.attempt(workloads).await;
            // Credentials that worked a moment ago may have been rotated.
            let expired = |failure: &Failure| {
                failure.reason == ErrorReason::CredentialsRejected && self.outage.is_none()
            };
            match result {
                Err(failure) if failure.is_transient() || expired(&failure) => {
                    self.outage = Some(failure)
                }
                result => return result,
            }
            self.publish();
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn attempt(&mut self, workloads: &Workloads) -> Result<(), Failure> {
        let prepared = Subject::prepare(workloads, &self.target).await?;
        if self.outage == Some(management_too_slow()) {
            self.outage = Some(silence());
        }
        let subject = prepared.find_node(workloads, &self.target).await?;
        self.api_reached = true;
        self.outage = None;
        // What was seen before an outage is not a current view.
        self.latest = None;
        self.adopt(&subject)?;
        if self.cordon_only {
            if !subject.node.is_cordoned() {
                act::change_node(&subject.workload, &subject.node, NodeChange::Cordon).await?;
            }
            self.end = Some(DrainStage::Cordoned);
            return Ok(());
        }
        self.work(subject).await
    }

    fn adopt(&mut self, subject: &Subject) -> Result<(), Failure> {
        let Subject {
            node,
            cluster,
            machine,
            ..
        } = subject;
        // After an outage the name must still lead to the same instance.
        (self.target.node, self.target.provider_id) =
            (node.name_any(), node.provider_id().to_owned());
        if let Some(proof) = self.proof.take() {
            self.policy.fence_until = Some(policy::check_proof(
                &proof,
                cluster.as_ref(),
                node.provider_id(),
                Timestamp::now(),
            )?);
        }
        let leaving = cluster
            .as_ref()
            .filter(|_| machine.as_ref().is_some_and(is_deleting));
        self.policy.load_balancer_wait = leaving.map(load_balancer_wait);
        Ok(())
    }

    async fn work(&mut self, subject: Subject) -> Result<(), Failure> {
        let Subject {
            workload,
            node: identity,
            rules,
            ..
        } = subject;
        let name = identity.name_any();
        let mut nodes = Mirror::<Node>::start(
            Api::all(workload.client.clone()),
            Some(format!("metadata.name={name}")),
        );
        let mut pods = Mirror::<Pod>::start(
            Api::all(workload.client.clone()),
            Some(format!("spec.nodeName={name}")),
        );
        let mut observer = Observer::new(&workload, rules);
        let mut last_change = None;
        loop {
            tokio::try_join!(nodes.synced(), pods.synced())?;
            let node = nodes
                .get("", &name)
                .filter(|node| node.uid() == identity.uid());
            let node = node.ok_or_else(|| subject::node_not_found(&reference(&identity)))?;
            let snapshot = observer
                .snapshot(node.clone(), pods.select(|_| true))
                .await?;
            let decision = self.decide(&workload, snapshot);

            let change = decision
                .node_change
                .map(|change| (change, node.resource_version()));
            if let Some((change, _)) = change.as_ref().filter(|_| change != last_change) {
                act::change_node(&workload, &node, *change).await?;
            }
            last_change = change;
            decision
                .removals
                .into_iter()
                .for_each(|removal| self.start(&workload, removal));
            if !decision.to_force.is_empty() {
                return Ok(());
            }
            if decision.stage == DrainStage::Drained && self.confirm(&workload, &name).await? {
                if decision.label_afterwards {
                    act::label_afterwards(workload, node);
                }
                self.end = Some(DrainStage::Drained);
                return Ok(());
            }
            self.publish();

            tokio::select! {
                Some(Ok((removal, effect))) = self.requests.join_next() => self.note(removal, effect)?,
                () = nodes.changed() => {}
                () = pods.changed() => {}
                () = observer.changed() => {}
                () = tokio::time::sleep(TICK) => {}
            }
            while let Some(Ok((removal, effect))) = self.requests.try_join_next() {
                self.note(removal, effect)?;
            }
        }
    }

    fn decide(&mut self, workload: &Workload, snapshot: Snapshot) -> Decision {
        let now = Timestamp::now();
        let decision = decide(&snapshot, &self.policy, &self.memory, now);
        self.memory.pods_gone =
            (decision.stage != DrainStage::Evicting).then(|| self.memory.pods_gone.unwrap_or(now));
        let last_node_change = self.latest.as_ref().map(|(_, last)| last.node_change);
        let awaits_writes = decision.node_change.is_some()
            || !decision.removals.is_empty()
            || !self.memory.in_flight.is_empty();
        if !awaits_writes || last_node_change.is_some_and(|last| last != decision.node_change) {
            self.memory.awaiting_writes_since = None;
        }
        if awaits_writes {
            self.memory.awaiting_writes_since.get_or_insert(now);
        }
        self.peers
            .follow(&workload.client, peers::refusing_budgets(&decision.waits));
        self.wait_spans.update(&decision);
        self.latest = Some((snapshot, decision.clone()));
        decision
    }

    /// A watch may lag, so the last word is the API server's.
    async fn confirm(&self, workload: &Workload, node: &str) -> Result<bool, Failure> {
        let present = pods_on(&workload.client, node).await?;
        let judged = |pod: &Pod| {
            self.latest
                .iter()
                .flat_map(|(snapshot, _)| &snapshot.pods)
                .any(|seen| seen.uid() == pod.uid())
        };
        Ok(present.iter().all(judged))
    }

    fn start(&mut self, workload: &Arc<Workload>, removal: Removal) {
        self.memory.in_flight.insert(
            pod::uid(&removal.pod).to_owned(),
            removal.budget_drawn_on().map(ToString::to_string),
        );
        let workload = workload.clone();
        let request = async move {
            let effect = act::remove(workload, &removal).await;
            (removal, effect)
        };
        self.requests.spawn(request.in_current_span());
    }

    fn note(&mut self, removal: Removal, effect: Result<Effect, Failure>) -> Result<(), Failure> {
        let uid = pod::uid(&removal.pod).to_owned();
        self.memory.in_flight.remove(&uid);
        let effect = effect?;
        self.memory.awaiting_writes_since = None;
        match effect {
            Effect::Deferred => {}
            Effect::Refused {
                blocker,
                retry_after,
            } => {
                let retry_at = time::later(Timestamp::now(), retry_after);
                self.memory.refusals.insert(
                    uid,
                    Refusal {
                        blocker: blocker.map(|blocker| *blocker),
                        retry_at,
                    },
                );
            }
            effect @ (Effect::Accepted | Effect::AlreadyGone) => {
                self.memory.refusals.remove(&uid);
                self.memory
                    .accepted
                    .insert((uid, removal.method, removal.grace));
                if matches!(effect, Effect::Accepted) {
                    self.record(removal);
                }
            }
        }
        Ok(())
    }

    fn record(&mut self, removal: Removal) {
        if let Some(workload) = &removal.returned_as {
            let returns = self.memory.returns.entry(workload.clone()).or_default();
            *returns = returns.saturating_add(1);
        }
        self.removed.push(removal.to_proto());
    }

    async fn settle(&mut self) {
        while let Some(Ok((removal, effect))) = self.requests.join_next().await {
            // The next call meets the same error, if it lasts.
            let _ = self.note(removal, effect);
        }
    }

    fn publish(&self) {
        if let Some(live) = &self.live {
            live.send_replace(self.answer());
        }
    }

    fn answer(&self) -> DrainResponse {
        let mut answer = DrainResponse {
            node: self.target.node.clone(),
            checkpoint: Some(self.memory.checkpoint()),
            removed: self.removed.clone(),
            api_reached: self.api_reached,
            ..DrainResponse::default()
        };
        let mut blockers = Vec::new();
        if let Some((snapshot, decision)) = &self.latest {
            let explainer = Explainer {
                snapshot,
                memory: &self.memory,
                peers: &self.peers.latest(),
                now: Timestamp::now(),
            };
            blockers = explainer.decision(decision, &self.policy);
            answer.set_stage(if decision.stage == DrainStage::Drained {
                DrainStage::Evicting
            } else {
                decision.stage
            });
            answer.pods_remaining = decision.pods_remaining.try_into().unwrap_or(u32::MAX);
            (answer.pods_left, answer.volumes_left) =
                (decision.pods_left.clone(), decision.volumes_left.clone());
            (answer.node_ready, answer.node_unreachable) =
                (snapshot.node.is_ready(), snapshot.node.is_unreachable());
            answer.fenced = snapshot.node.is_out_of_service();
            answer.to_force = decision.to_force.clone();
        }
        if let Some(outage) = &self.outage {
            blockers = vec![outage.to_blocker(subject::node_ref(&self.target))];
        }
        answer.set_stage(self.end.unwrap_or(answer.stage()));
        (answer.blockers, answer.blocker_count) = offramp::rank_blockers(blockers);
        answer
    }
}

/// A value that cannot be understood must not hold the Machine, so it counts as no wait.
fn load_balancer_wait(cluster: &Cluster) -> Duration {
    match marks::duration(cluster, marks::LOAD_BALANCER_WAIT) {
        Ok(wait) => wait.unwrap_or_default(),
        Err(invalid) => {
            tracing::warn!(problem = invalid.message, "a setting is ignored");
            Duration::ZERO
        }
    }
}
