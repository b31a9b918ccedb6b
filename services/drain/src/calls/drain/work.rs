//! The drain's loop: take an observation, decide, start the writes, and wait for something to change.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use offramp::Failure;
use offramp::drain::v1::{DrainStage, DrainTarget};
use offramp_clusters::{WorkloadCluster, pods_on, version};
use offramp_disruption::pod;
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{surge, withdrawal};
use tokio::time::{Instant, sleep, timeout};

use super::Run;
use crate::act;
use crate::decide::{Decision, Memory, PodPatch, decide, refusing_budgets};
use crate::read::{Observation, Observer};
use crate::request::{Management, Purpose, Subject};

/// How often the clock alone prompts a new decision. It sends no request.
const TICK: Duration = Duration::from_millis(250);
/// Cluster API reads its drain rules as often.
const READ_MANAGEMENT_AGAIN: Duration = Duration::from_secs(20);
const PAUSE_FOR_WATCH: Duration = Duration::from_secs(1);
/// How long writes under way may delay the announcement of a surge. An eviction can hang in a webhook for far longer.
const LONGEST_WAIT_TO_ANNOUNCE: Duration = Duration::from_secs(5);
/// Each call reads the pods' Deployments and autoscalers anew, and cannot explain a budget until it has them. An answer
/// waits this long for them, so that a blocker which the caller knows does not vanish or change its remedy meanwhile.
const LONGEST_WAIT_FOR_READS: Duration = Duration::from_secs(5);

pub(super) enum LoopExit {
    Done,
    KubeconfigChanged,
}

impl Run {
    pub(super) async fn work(
        &mut self,
        management: &Management,
        subject: Subject,
        mut observer: Observer,
    ) -> Result<LoopExit, Failure> {
        let (workload, node) = (subject.workload, subject.node);
        observer.surroundings.set_rules(subject.rules);
        let target = self.target.clone();
        // Rules that another call has just read are still newer than this call.
        let purpose = match self.purpose() {
            Purpose::DrainWithSettings => Purpose::FromMachine,
            purpose => purpose,
        };
        let read_again = || read_management_later(management, &target, purpose, &node).boxed();
        let mut reading = read_again();
        let mut published = None::<Instant>;
        loop {
            let mut observed = Box::pin(observer.observe(&node)).await?;
            if let Err(failure) = self.check_still_out(&observed.node) {
                // The watch may not show yet what this call has read.
                if version(&*observed.node) >= version(&node) {
                    return Err(failure);
                }
                let _ = timeout(PAUSE_FOR_WATCH, observer.changed()).await;
                continue;
            }
            let decision = self.decide(&workload, &mut observed);
            observer.details.read(&decision.wanted);
            observer.details.watch(&decision.wanted);
            self.peers.follow(
                &workload,
                refusing_budgets(&decision.waits),
                Some(&management.snapshot_memory),
                true,
            );
            self.start_writes(&workload, &observed, &decision);
            // The caller must record the pods to force before the drain may go on. A hard deadline is running, so it
            // gets its answer at once.
            if !decision.to_force.is_empty() {
                return Ok(LoopExit::Done);
            }
            // The caller must also record that a surge is due. But only the call that sent an eviction hears its reply
            // and can report it, so the evictions under way are waited for first.
            if decision.wants_surge {
                let _ = timeout(LONGEST_WAIT_TO_ANNOUNCE, self.await_writes()).await;
                return Ok(LoopExit::Done);
            }
            if decision.stage == DrainStage::Drained {
                self.is_watch_behind = !shows_every_pod(&workload, &observed, &self.memory).await?;
                if !self.is_watch_behind {
                    if decision.label_afterwards {
                        act::label_afterwards(workload, observed.node);
                    }
                    self.end = Some(DrainStage::Drained);
                    return Ok(LoopExit::Done);
                }
            }
            let silent_for = published.get_or_insert_with(Instant::now).elapsed();
            let awaits_reads = decision.awaits_deployments()
                || self.peers.awaits_remedy()
                || self.memory.awaits_trial();
            if !awaits_reads || silent_for >= LONGEST_WAIT_FOR_READS {
                self.publish();
                published = Some(Instant::now());
            }

            tokio::select! {
                Some(Ok(finished)) = self.writes.join_next() => self.record_write(finished)?,
                () = observer.changed() => {}
                () = sleep(if self.is_watch_behind { PAUSE_FOR_WATCH } else { TICK }) => {}
                result = &mut reading => {
                    reading = read_again();
                    match result {
                        Ok(new) if !Arc::ptr_eq(&new.workload, &workload) => return Ok(LoopExit::KubeconfigChanged),
                        Ok(subject) => {
                            self.policy.surge.apply_subject(&subject, &self.target, self.has_settings);
                            observer.surroundings.set_rules(subject.rules);
                        }
                        // The rules that are known still hold while the management API is away.
                        Err(failure) if failure.is_transient() => {}
                        Err(failure) => return Err(failure),
                    }
                }
            }
            while let Some(Ok(finished)) = self.writes.try_join_next() {
                self.record_write(finished)?;
            }
        }
    }

    fn decide(&mut self, workload: &WorkloadCluster, observed: &mut Observation) -> Decision {
        let now = self.clock.now();
        self.count_time();
        self.outage = None;
        self.is_watch_behind = false;
        self.last_view = now;
        self.memory.saw_node(&observed.node, now);
        let has_reached_webhooks = |uid: &str| workload.answered_evictions.contains_key(uid);
        self.memory
            .saw_pods(&observed.node, &observed.pods, has_reached_webhooks, now);

        let mut decision = decide(observed, &self.policy, &self.memory, now);
        // No watch shows yet what the replica's other drains are isolating, so decide again with that counted.
        if decision.patches.iter().any(PodPatch::isolates) {
            let isolating = workload.isolating.lock();
            let claims = isolating.iter().map(|(uid, at)| ((*uid).clone(), at));
            observed.isolating = claims.collect();
            decision = decide(observed, &self.policy, &self.memory, now);
            for PodPatch { pod, .. } in decision.patches.iter().filter(|it| it.isolates()) {
                isolating.insert(pod::uid(pod).to_owned(), version(&**pod));
            }
        }
        self.memory
            .surges
            .saw_pods(&observed.pods, &decision.remarks);
        for loss in &decision.losses {
            if self.losses.iter().all(|known| known.pod != loss.pod) {
                self.losses.push(loss.clone());
            }
        }
        for daemon_set in &decision.stopped_last {
            self.memory.returns.entry(daemon_set.clone()).or_insert(1);
        }
        let has_pods = decision.stage == DrainStage::Evicting && !decision.is_stopping_last;
        let has_volumes = has_pods || decision.stage == DrainStage::WaitingForVolumes;
        self.memory.pods_gone = (!has_pods).then(|| self.memory.pods_gone.unwrap_or(now));
        self.volumes_gone = (!has_volumes).then(|| self.volumes_gone.unwrap_or(now));
        self.wait_spans.update(&decision);
        self.latest = Some((observed.clone(), decision.clone()));
        decision
    }
}

async fn read_management_later(
    management: &Management,
    target: &DrainTarget,
    purpose: Purpose,
    node: &Node,
) -> Result<Subject, Failure> {
    sleep(READ_MANAGEMENT_AGAIN).await;
    let prepared = Subject::prepare(management, target, purpose).await?;
    prepared.with_node(management, target, node.clone()).await
}

/// A watch may lag, so the Node counts as empty only after a fresh list. Returns whether the observation has every pod
/// that the API server lists, and shows each isolated or withdrawn one as such. A pod that comes in the place of one that was
/// stopped last does not matter.
async fn shows_every_pod(
    workload: &WorkloadCluster,
    observed: &Observation,
    memory: &Memory,
) -> Result<bool, Failure> {
    let present = pods_on(&workload.client, &observed.node.name_any()).await?;
    let is_shown = |pod: &Pod| {
        let shown = observed.pods.iter().find(|shown| shown.uid() == pod.uid());
        // A pod is first isolated and then withdrawn, so these pairs sort in that order.
        let stage = |pod: &Pod| (surge::is_isolated(pod), withdrawal::is_withdrawn(pod));
        match memory.has_stopped_last(pod) {
            true => !is_deleting(pod) || shown.is_some_and(|shown| is_deleting(&**shown)),
            false => shown.is_some_and(|shown| stage(shown) >= stage(pod)),
        }
    };
    Ok(present.iter().all(is_shown))
}
