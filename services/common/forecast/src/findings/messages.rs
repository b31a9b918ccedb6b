//! What a trouble is, and why it may not come true.

use offramp::text;
use offramp_disruption::budget::Budget;

use super::Reporter;
use crate::resources::{CPU, MEMORY};
use crate::snapshot::Health;
use crate::{Lack, PodId, Trouble, TroubleKind};

impl Reporter<'_> {
    pub fn message(&self, trouble: &Trouble) -> String {
        let model = self.model;
        let pod = trouble.pod;
        let would = if trouble.is_certain { "would" } else { "might" };
        match trouble.kind {
            TroubleKind::NeverAllowed(budget) => never_allows(model.budget(budget)),
            TroubleKind::BudgetNotProcessed(budget) => format!(
                "the disruption controller has not yet processed {}, and until then it allows no eviction",
                model.budget(budget).object
            ),
            TroubleKind::SeveralBudgets => {
                let names: Vec<_> = self.budgets_of(pod).iter().map(|budget| &budget.name).collect();
                format!(
                    "the budgets {} all select the pod, and Kubernetes then refuses every eviction",
                    text::capped_list(&names, 4)
                )
            }
            TroubleKind::HeldByBrokenPod { budget, peer } => {
                let peer = model.pods[peer].trimmed;
                let state = match peer.health {
                    Health::Unschedulable => "cannot be scheduled",
                    _ => "is not Ready",
                };
                format!("{} is used up, because pod {} {state}", model.budget(budget).object, peer.name)
            }
            TroubleKind::HeldForRoom { budget, peer, lack } => format!(
                "{} {would} wait for ever for the replacement of pod {}: {}",
                model.budget(budget).object,
                model.pods[peer].trimmed.name,
                self.why_no_room(peer, lack)
            ),
            TroubleKind::HeldByMissingPods(budget) => {
                let Budget { object, healthy, expected, .. } = model.budget(budget);
                format!("{object} is used up, because pods are missing: it expects {expected}, and {healthy} are healthy")
            }
            TroubleKind::CompletedAndStays => format!(
                "the {} says to wait for the pod, and although it has completed, Cluster API waits until it is deleted",
                model.pods[pod].class.basis
            ),
            TroubleKind::WebhookBroken(webhook) => {
                let webhook = &model.snapshot.webhooks[webhook];
                format!("the webhook {} has no Ready pod, and as it fails closed, the API server refuses {}", webhook.name, webhook.refused_requests)
            }
            TroubleKind::Stranded(lack) => format!("its replacement {would} stay Pending: {}", self.why_no_room(pod, lack)),
            TroubleKind::WaitsForNewNode(lack) => format!(
                "its replacement {would} be Pending until the rollout adds another Node: {}",
                self.why_no_room(pod, lack)
            ),
            TroubleKind::NeverCompletes => format!(
                "the {} says to wait until the pod completes, and with restartPolicy Always it never does",
                model.pods[pod].class.basis
            ),
            TroubleKind::StuckTerminating => "the pod was deleted over five minutes ago and is still there, and a drain would wait for it".to_owned(),
            TroubleKind::WebhookDown(webhook) => {
                let webhook = &model.snapshot.webhooks[webhook];
                format!(
                    "the webhook {} would have no pod left, and as it fails closed, the API server would then refuse {}",
                    webhook.name, webhook.refused_requests
                )
            }
            TroubleKind::HeldByOperator(budget) => format!(
                "{} allows no eviction until the pod's operator has moved it",
                model.budget(budget).object
            ),
            TroubleKind::Outage => self.outage(pod),
            TroubleKind::Lost => "nothing would recreate it".to_owned(),
            TroubleKind::LosesLocalData => format!(
                "the data in these volumes stays behind on the Node: {}",
                text::capped_list(&model.pods[pod].trimmed.local_volumes, 4)
            ),
            TroubleKind::RestartsJob => "its pod would be stopped, and start again from the beginning".to_owned(),
        }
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
            doubts.push("It depends on where the scheduler puts the other pods.".to_owned());
        }
        if trouble.kind.is_about_room() {
            if let Some(autoscaler) = &model.snapshot.autoscaler {
                doubts.push(format!("An autoscaler may add a Node: {autoscaler}."));
            }
            if let Some(scheduler) = &model.needs(trouble.pod).other_scheduler {
                doubts.push(format!("The scheduler {scheduler} may have other rules."));
            }
        }
        let own = match trouble.kind {
            TroubleKind::BudgetNotProcessed(_) => {
                Some("A budget that has just been written is processed within seconds.")
            }
            TroubleKind::HeldByOperator(_) => Some(
                "Only the operator knows whether it can move the pod. If it cannot, this blocks.",
            ),
            TroubleKind::WebhookDown(webhook)
                if !model
                    .snapshot
                    .intercepts(webhook, model.pods[trouble.pod].trimmed) =>
            {
                Some("Its selectors leave out its own pods, so it can come back by itself.")
            }
            TroubleKind::CompletedAndStays => {
                Some("A Job's ttlSecondsAfterFinished, or a CronJob's next runs, may delete it.")
            }
            _ => None,
        };
        doubts.extend(own.map(str::to_owned));
        doubts.join(" ")
    }
}

fn never_allows(budget: &Budget) -> String {
    let Budget {
        object,
        desired,
        expected,
        ..
    } = budget;
    let why = match &budget.sync_error {
        Some(error) => format!("its controller says: {error}"),
        None if *expected == 0 => {
            "it cannot count pods that have no scalable controller".to_owned()
        }
        None if desired >= expected => {
            format!("it needs {desired} healthy, and there are {expected} in all")
        }
        None => format!("it needs {desired} healthy, and its other pods would not be replaced"),
    };
    format!("{object} can never allow an eviction: {why}")
}
