//! Turns a decision's waits into blockers that a person can act on. It does no I/O.
//!
//! Each wait gives one blocker. `progress` times them, and one that has stood for too long needs a person.

mod ahead;
mod budgets;
mod progress;
mod requests;
mod surges;
mod volumes;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::drain::v1::DrainStage;
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_disruption::remedies::Reader;
use offramp_disruption::{class::Basis, pod};
use offramp_kinds::capi::finalizer_blocker;
use offramp_kinds::marks::LOAD_BALANCER_WAIT;
use offramp_kinds::node::{LONGEST_FLAP, NodeExt};
use offramp_kinds::{creation_time, deletion_time, kubectl, patience, reference, time};

pub(crate) use progress::{WaitTimes, Waiting};
pub(crate) use requests::{failing, pending, refused_change};
pub(crate) use surges::stranded;

use crate::decide::{Decision, LONG_SILENCE, Memory, Remark, Wait, granted_grace};
use crate::read::{Observation, Peers};
use crate::request::Policy;

pub(crate) fn with_owner(pod: &Pod, blocker: Blocker) -> Blocker {
    Blocker {
        owner: pod::workload(pod).map(|it| pod::top_owner(it, pod.labels())),
        ..blocker
    }
}

/// No pod moves while a change to the Node is refused, so such a wait has not begun then. A request that seemed to hang
/// would even count as drain's own fault.
pub(crate) fn waits_for_a_move(blocker: &Blocker) -> bool {
    use BlockerReason::*;
    matches!(
        blocker.reason(),
        RequestPending | BudgetSpent | WaitingForOperator | WaitingForReplacement
    )
}

pub(crate) struct Explainer<'a> {
    pub observed: &'a Observation,
    pub policy: &'a Policy,
    pub memory: &'a Memory,
    pub peers: &'a Peers,
    pub now: Timestamp,
}

impl Explainer<'_> {
    /// The blockers of a live drain. Each passes through `times`, so none says for ever that waiting can help.
    pub(crate) fn decision(&self, decision: &Decision, times: &mut WaitTimes) -> Vec<Blocker> {
        let mut waits = self.waits(&decision.waits, &decision.remarks);
        for Waiting { blocker, .. } in &mut waits {
            blocker
                .since
                .get_or_insert(time::to_proto(self.memory.start));
        }
        if self.memory.node_refusal().is_some() {
            waits.retain(|it| !waits_for_a_move(&it.blocker));
        }
        waits.extend(decision.node_change.map(|change| self.node_change(change)));
        waits.extend(decision.volumes.iter().map(|held| self.volume(held)));
        if decision.stage == DrainStage::WaitingForLoadBalancers {
            waits.push(self.load_balancers());
        }
        let blockers = times.judge(waits, self.now).into_iter();
        let blockers = blockers.map(|it| self.with_delete_time(it, decision));
        ahead::follow(blockers.collect(), &decision.first_group)
    }

    /// A deletion that is overdue is not going through, so its time promises nothing.
    fn with_delete_time(&self, blocker: Blocker, decision: &Decision) -> Blocker {
        let pod = blocker.object.clone().unwrap_or_default().to_string();
        let is_ahead = |due: &&Timestamp| time::elapsed(**due, self.now) < patience::PAST_ITS_END;
        // The time drifts a little from call to call, and each change of a blocker is a write of its record.
        // It is rounded down, because it is the last moment for taking a force back.
        let coarse = TimestampRound::new()
            .smallest(Unit::Second)
            .increment(5)
            .mode(RoundMode::Floor);
        let due = decision.delete_times.get(&pod).filter(is_ahead);
        let Some(due) = due.and_then(|due| due.round(coarse).ok()) else {
            return blocker;
        };
        Blocker {
            delete_time: Some(time::to_proto(due)),
            ..blocker.with_addition(&format!(
                "; the hard deadline deletes the pod at {}",
                time::moment(due)
            ))
        }
    }

    /// A preview has no past of its own. So a wait on a budget is dated from the last progress that the cluster shows, and
    /// one of which the cluster shows no start is left for the caller to date.
    pub(crate) fn preview(
        &self,
        waits: &[(Arc<Pod>, Wait)],
        remarks: &BTreeMap<String, Remark>,
    ) -> Vec<Blocker> {
        let date = |it: Waiting| match (it.blocker.reason(), it.progress) {
            (BlockerReason::BudgetSpent | BlockerReason::WaitingForOperator, Some(progress)) => it
                .blocker
                .with_since(Some(time::to_proto(progress.min(self.now)))),
            _ => it.blocker,
        };
        let blockers = self.waits(waits, remarks).into_iter().map(date);
        ahead::follow(blockers.collect(), &[])
    }

    fn reader(&self) -> Reader {
        self.policy.reader()
    }

    fn waits(
        &self,
        waits: &[(Arc<Pod>, Wait)],
        remarks: &BTreeMap<String, Remark>,
    ) -> Vec<Waiting> {
        let mut shared = progress::SharedProgress::new();
        let explain = |(pod, wait): &(Arc<Pod>, Wait)| {
            let remark = remarks.get(pod::uid(pod));
            let blocker = self.wait(pod, wait, remark == Some(&Remark::Offer));
            let blocker = with_owner(pod, surges::with_remark(pod, blocker, remark));
            let webhook = self
                .memory
                .last_answer(pod)
                .and_then(|last| last.reply.webhook.as_ref());
            if webhook.is_some() && blocker.reason() == BlockerReason::EvictionRefused {
                return Waiting {
                    limit: Some(patience::WEBHOOK_DOWN),
                    ..blocker.into()
                };
            }
            Waiting {
                progress: self.progress(pod, wait, &mut shared),
                ..blocker.into()
            }
        };
        waits.iter().map(explain).collect()
    }

    fn wait(&self, pod: &Pod, wait: &Wait, offers_surge: bool) -> Blocker {
        let object = reference(pod);
        match wait {
            Wait::Request => self.request(pod),
            Wait::Surge(wait) => self.surge_wait(pod, wait),
            Wait::Terminating => self.terminating(pod),
            Wait::Budget(budget) => self.with_reply(pod, self.budget(pod, budget, offers_surge)),
            Wait::SeveralBudgets(_) => self.with_reply(pod, self.several_budgets(pod)),
            Wait::EarlierGroup { own, first } => {
                let message =
                    format!("the pod has order {own}, and pods of order {first} have not all left");
                Blocker::passing(BlockerReason::EarlierPodsFirst, object, message)
                    .with_remedy("See what holds those pods. A MachineDrainRule's spec.drain.order sets the order.")
            }
            Wait::Completion(basis) => {
                let message = format!("the {basis} says to let the pod finish");
                let cause = match basis {
                    Basis::Rule(name) => Some(ObjectRef::named("MachineDrainRule", name)),
                    _ => None,
                };
                let blocker = match pod::runs_for_ever(pod) {
                    true => Blocker::lasting(
                        BlockerReason::WaitingForCompletion,
                        object,
                        message + ", and its restartPolicy is Always",
                    ),
                    false => Blocker::passing(BlockerReason::WaitingForCompletion, object, message),
                };
                blocker
                    .with_causes(cause)
                    .with_remedy(self.completion_remedy(pod, basis))
            }
            Wait::NoController => Blocker::lasting(
                BlockerReason::PodWithoutController,
                object,
                "nothing would recreate the pod",
            )
            .with_remedy("Move it yourself, or pass --force to lose it."),
            Wait::LocalData => {
                let volumes = text::capped_list(&pod::empty_dirs(pod), 3);
                let message = format!("its emptyDir {volumes} would be lost");
                Blocker::lasting(BlockerReason::PodWithLocalData, object, message)
                    .with_remedy("Save the data, then pass --delete-emptydir-data.")
            }
            Wait::RacedCordon => pending(
                object,
                "the pod came after the cordon, and is evicted in a moment",
            ),
            Wait::SilentNode => {
                let flap = time::brief(LONGEST_FLAP);
                let remedy = format!(
                    "Wait. If it stays so for {flap}, the pod is evicted with 1s of grace."
                );
                Blocker::passing(
                    BlockerReason::NodeSilent,
                    object,
                    "its Node has just turned unreachable",
                )
                .with_remedy(remedy)
            }
            Wait::Returning(times) => {
                let owner = pod::workload(pod).map_or("something".to_owned(), |it| it.to_string());
                let times = times.map(|it| format!(" {it} times")).unwrap_or_default();
                let message = format!("{owner} has put a pod back on the cordoned Node{times}");
                Blocker::lasting(BlockerReason::PodKeepsReturning, object, message)
                    .with_remedy(self.returning_remedy(pod))
            }
        }
    }

    fn terminating(&self, pod: &Pod) -> Blocker {
        let deadline = deletion_time(pod).unwrap_or(self.now);
        let grace = granted_grace(pod);
        let (object, grace_text) = (reference(pod), time::brief(grace));
        let overdue = time::elapsed(deadline, self.now) >= patience::PAST_ITS_END;
        let has_stopped = grace.is_zero() || pod::is_finished(pod) || self.now > deadline;
        let refusal = self
            .memory
            .deletion_refusal(pod)
            .filter(|_| overdue && !grace.is_zero());
        let blocker = if let Some(reply) = refusal {
            self.refused_end(pod, reply)
        } else if has_stopped && !pod.finalizers().is_empty() {
            Blocker {
                waiting_can_help: !overdue,
                ..finalizer_blocker(pod, pod.finalizers())
            }
        } else if overdue {
            let ready = self.observed.node.ready_condition();
            let ready = ready.map_or("Unknown", |ready| &ready.status);
            let message = format!(
                "its grace period is over, and the kubelet (Ready={ready}) has not confirmed its end"
            );
            let remedy = self.reader().advise(
                "Check the kubelet and the container runtime. Only once the pod is known to have stopped",
                &kubectl::on_object("delete", &object, &["--force"]),
            );
            Blocker::lasting(BlockerReason::PodStuckTerminating, object, message)
                .with_remedy(remedy)
        } else if self.memory.is_node_lost(self.now) && grace > Duration::from_secs(1) {
            let message = format!(
                "its Node is unreachable, but the pod may still be using its {grace_text} of grace"
            );
            let remedy = format!(
                "Wait. The grace period is cut once the Node has been unreachable for {}.",
                time::brief(LONG_SILENCE)
            );
            Blocker::passing(BlockerReason::NodeSilent, object, message).with_remedy(remedy)
        } else {
            let message = format!("the pod is stopping, with {grace_text} of grace");
            Blocker::passing(BlockerReason::PodTerminating, object, message)
                .with_remedy("Wait. spec.terminationGracePeriodSeconds sets the limit.")
        };
        // An absurd grace period would date the blocker to a year that no record can hold.
        let since = creation_time(pod).max(Some(time::earlier(deadline, grace)));
        blocker.with_since(since.map(time::to_proto))
    }

    fn load_balancers(&self) -> Waiting {
        let wait = self.policy.load_balancer_wait.unwrap_or_default();
        let message = format!("load balancers get {} to drop the Node", time::brief(wait));
        let remedy = format!("Wait, or lower the Cluster's annotation {LOAD_BALANCER_WAIT}.");
        let node = reference(&*self.observed.node);
        let blocker = Blocker::passing(BlockerReason::LoadBalancerWait, node, message)
            .with_remedy(remedy)
            .with_since(self.memory.pods_gone.map(time::to_proto));
        Waiting {
            progress: self.memory.pods_gone.map(|gone| time::later(gone, wait)),
            ..blocker.into()
        }
    }
}
