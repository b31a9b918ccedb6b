//! What a trouble is, and why it may not come true.

use offramp::text;
use offramp_disruption::refusal::Refusal;

use super::Reporter;
use super::unknowns::{GATE_MAY_OPEN, doubts_about_room};
use crate::resources::{CPU, MEMORY};
use crate::{Lack, PodId, Refused, Trouble, TroubleKind};

impl Reporter<'_> {
    pub fn message(&self, trouble: &Trouble) -> String {
        let model = self.model;
        let pod = trouble.pod;
        let would = if trouble.is_certain { "would" } else { "might" };
        let basis = &model.pods[pod].class.basis;
        match trouble.kind {
            TroubleKind::Refused(Refused { budget, peer: Some(peer), lack: Some(lack), .. }) => format!(
                "{} {would} wait for ever for the replacement of pod {}: {}",
                model.budget(budget).object,
                model.pods[peer].trimmed.name,
                self.why_no_room(peer, lack)
            ),
            TroubleKind::Refused(refused) => self.verdict(trouble, refused).message,
            TroubleKind::SeveralBudgets => self.overlap(trouble).message,
            TroubleKind::Stranded(lack) => format!("its replacement {would} stay Pending: {}", self.why_no_room(pod, lack)),
            TroubleKind::WaitsForNewNode(lack) => format!(
                "its replacement {would} be Pending until the rollout adds another Node: {}",
                self.why_no_room(pod, lack)
            ),
            TroubleKind::NeverCompletes => {
                format!("the {basis} says to wait until the pod completes, and with restartPolicy Always it never does")
            }
            TroubleKind::CompletedAndStays => format!(
                "the {basis} says to wait for the pod, and although it has completed, Cluster API waits until it is deleted"
            ),
            TroubleKind::StuckTerminating => {
                "the pod was deleted over five minutes ago and is still there, and a drain would wait for it".to_owned()
            }
            TroubleKind::KeepsReturning if model.pods[pod].home.is_none() => {
                "it is Pending and tolerates the cordon, so it might take the room that the drain frees, and come back after \
                 each eviction"
                    .to_owned()
            }
            TroubleKind::KeepsReturning => {
                let why = match model.needs(pod).node_name {
                    Some(_) => "its template sets nodeName",
                    None => "it tolerates the cordon",
                };
                format!("{why}, so its replacement {would} come back to the Node after each eviction")
            }
            TroubleKind::FailsJob => {
                "the Job would fail and be lost, because its backoffLimit or podFailurePolicy does not allow the eviction"
                    .to_owned()
            }
            TroubleKind::Preempted(by) => format!(
                "the scheduler {would} stop the pod, whatever its budget says, to make room for the replacement of {}",
                model.pod_ref(by)
            ),
            TroubleKind::Denied(denial) => self.denial_message(denial),
            TroubleKind::Outage => self.outage(pod),
            TroubleKind::Lost => "nothing would recreate it".to_owned(),
            TroubleKind::LosesLocalData => format!(
                "the data in these volumes stays behind on the Node: {}",
                text::capped_list(&model.pods[pod].trimmed.local_volumes, 4)
            ),
            TroubleKind::RestartsJob => "its pod would be stopped, and start again from the beginning".to_owned(),
        }
    }

    /// The message, followed by any doubt.
    pub fn message_with_doubt(&self, trouble: &Trouble) -> String {
        match (self.message(trouble), self.doubt(trouble)) {
            (message, doubt) if doubt.is_empty() => message,
            (message, doubt) => format!("{message}. {doubt}"),
        }
    }

    /// A doubt on the refusal that the pod's Deployment reports.
    fn why_refusal_may_pass(&self, pod: PodId) -> Option<&'static str> {
        let model = self.model;
        let refused = model.deployment(pod)?.refused.as_ref()?;
        let is_only_full = match model.rehearsed_creation(pod) {
            Some(None) => {
                return Some(
                    "A dry run is admitted now, so its controller's next try may succeed.",
                );
            }
            Some(Some(denial)) => model.is_only_full(&denial),
            None => refused.is_over_quota(),
        };
        is_only_full.then_some("A full quota admits it once a pod that is stopping has gone.")
    }

    /// Only for a budget that would allow an eviction if all the pods that it selects ran.
    fn selects_a_gated_pod(&self, refused: Refused) -> bool {
        let model = self.model;
        !model.budget(refused.budget).never_allows()
            && model
                .pods_under(refused.budget)
                .iter()
                .any(|pod| model.pods[*pod].home.is_none() && model.needs(*pod).is_gated)
    }

    fn outage(&self, pod: PodId) -> String {
        let replicas = self.replicas(pod);
        match (replicas.all, replicas.healthy) {
            (1, _) => {
                "it has one replica, and would be down until the replacement is Ready".to_owned()
            }
            (all, 1) => format!(
                "only one of its {all} replicas is Ready, and no budget keeps that one running"
            ),
            (all, _) => {
                format!("all {all} replicas would be down at once, and no budget paces them")
            }
        }
    }

    fn why_no_room(&self, pod: PodId, lack: Lack) -> String {
        let reason = match lack {
            Lack::OpenNode => "no other Node takes pods",
            Lack::Gate => "its template has a scheduling gate",
            Lack::Predecessor => {
                "its StatefulSet makes it only once every earlier pod is Ready, and one would not be"
            }
            Lack::SelectedNode => "no other Node matches its node selector or affinity",
            Lack::ToleratedNode => {
                "the Nodes that it could use have taints that it does not tolerate"
            }
            Lack::VolumeAccess => "no other Node that it could use reaches its volumes",
            Lack::Resource(resource) => {
                return format!(
                    "no Node that it could use has {} free",
                    self.request(pod, resource)
                );
            }
            Lack::HostPort => "its host port is taken on every Node that has room",
            Lack::Affinity => "no Node with room is near the pods that its affinity requires",
            Lack::AntiAffinity => "pod anti-affinity rules out every Node that has room",
            Lack::Spread => "its topology spread constraint rules out every Node that has room",
        };
        reason.to_owned()
    }

    fn request(&self, pod: PodId, resource: usize) -> String {
        let thousandths = self.model.requests(pod)[resource];
        match self.model.resources.tracked[resource] {
            "pods" => "a place for one more pod".to_owned(),
            _ if resource == CPU => format!("{thousandths}m cpu"),
            _ if resource == MEMORY => format!("{}Mi of memory", thousandths / 1000 / (1 << 20)),
            name => format!("{} {name}", thousandths / 1000),
        }
    }

    /// Why the trouble may not come true, in sentences. Empty if there is no such reason.
    pub(super) fn doubt(&self, trouble: &Trouble) -> String {
        let model = self.model;
        let mut doubts = Vec::new();
        if !trouble.is_certain {
            let chance = match trouble.kind {
                TroubleKind::KeepsReturning => "The scheduler may choose another Node.",
                kind if kind.is_about_room() => {
                    "It depends on where the scheduler puts the other pods."
                }
                _ => "It depends on the order in which the pods are evicted.",
            };
            doubts.push(chance.to_owned());
        }
        if trouble.kind.is_about_room() {
            let seeks_room = match trouble.kind {
                TroubleKind::Refused(Refused {
                    peer: Some(pod), ..
                })
                | TroubleKind::Preempted(pod) => pod,
                _ => trouble.pod,
            };
            doubts.extend(doubts_about_room(model, seeks_room));
        }
        let own = match trouble.kind {
            kind if kind.refusal() == Some(Refusal::Operator) => Some(
                "Only the operator knows whether it can move the pod. If it cannot, this blocks.",
            ),
            TroubleKind::Denied(denial) => return self.denial_doubts(denial).join(" "),
            // With no Cluster there is no telling who drains.
            TroubleKind::KeepsReturning if self.rule_namespace.is_empty() => Some(
                "Cluster API's drain waits for such a pod, but kubectl offramp drain leaves it on the Node and ends.",
            ),
            kind if kind.refusal() == Some(Refusal::GatedPod) => Some(GATE_MAY_OPEN),
            kind if kind.refusal() == Some(Refusal::ReplacementRefused) => {
                self.why_refusal_may_pass(trouble.pod)
            }
            TroubleKind::Refused(it)
                if model.budget_that_loses(trouble.pod) == Some(it.budget)
                    && !model.budget(it.budget).never_allows() =>
            {
                Some("Something may add that label to the new pods.")
            }
            TroubleKind::Refused(it)
                if it.refusal == Refusal::NeverAllows && self.selects_a_gated_pod(it) =>
            {
                Some(
                    "The budget also selects a pod with a scheduling gate, which counts if it ever runs.",
                )
            }
            TroubleKind::Stranded(_) if !model.would_be_healthy_elsewhere(trouble.pod) => {
                Some("The pod is not Ready as it is, so no more would be down than now.")
            }
            // With no Cluster there is no telling whether the Node stays.
            TroubleKind::Stranded(Lack::Spread) if self.rule_namespace.is_empty() => Some(
                "A cordoned Node counts towards the spread, so the pod may fit once that is deleted.",
            ),
            TroubleKind::CompletedAndStays => {
                Some("A Job's ttlSecondsAfterFinished, or a CronJob's next runs, may delete it.")
            }
            _ => None,
        };
        doubts.extend(own.map(str::to_owned));
        doubts.join(" ")
    }
}
