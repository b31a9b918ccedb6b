//! A pod that has to leave its Node, and the remedies for the causes that are its own.

use offramp::{ObjectRef, text};

use super::{Pacing, PodAutoscaler, Remedy, Scaling, is_scalable};
use crate::{Labels, class::Basis, eligibility::Terms, pod, selector};

const JOB_NAME: &str = "job-name";
/// These differ between the pods of one workload, as does any label whose name ends in `-hash`.
const LABELS_OF_ONE_POD: [&str; 2] = [
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
];

#[derive(Clone)]
pub struct Leaver<'a> {
    pub pod: ObjectRef,
    pub labels: &'a Labels,
    /// What [`pod::workload`] says.
    pub workload: Option<ObjectRef>,
    pub has_operator: bool,
    /// None unless it is the pod of a Deployment that could be read.
    pub terms: Option<&'a Terms>,
    /// False if it has a volume that only one Node can use, or if that or its autoscaler is unknown.
    pub may_add_replica: bool,
    pub autoscaler: Option<&'a PodAutoscaler>,
    /// Where MachineDrainRules for its Node would be. None if none apply.
    pub rule_namespace: Option<&'a str>,
}

impl Leaver<'_> {
    /// For a pod whose replacement comes back to the cordoned Node.
    pub fn skip(&self) -> Vec<Remedy> {
        let (namespace, labels) = (&self.pod.namespace, self.shared_labels());
        let mut remedies = Vec::new();
        // With no labels to go by, these would skip every pod of the namespace.
        if !labels.is_empty() {
            let name = format!(
                "skip-{namespace}-{}",
                self.owner().unwrap_or_else(|| self.pod.clone()).name
            );
            if let Some(rule_namespace) = self
                .rule_namespace
                .filter(|_| text::check_name("", &name).is_ok())
            {
                let rule = ObjectRef::new("MachineDrainRule", rule_namespace, name);
                remedies.push(Remedy::SkipByRule(rule, namespace.clone(), labels.clone()));
            } else {
                remedies.push(Remedy::SkipPods(namespace.clone(), labels));
            }
        }
        remedies.extend(self.template().map(Remedy::SkipByTemplate));
        remedies.push(Remedy::HonourCordon);
        remedies
    }

    /// For a pod that a drain waits for, because of `basis`.
    pub fn stop_waiting(&self, basis: &Basis, runs_for_ever: bool) -> Vec<Remedy> {
        let deletion = Remedy::DeletePod(self.pod.clone());
        if !runs_for_ever {
            return vec![Remedy::WaitForCompletion, deletion];
        }
        let mut remedies = vec![match (basis, self.rule_namespace) {
            (Basis::Rule(rule), Some(namespace)) => {
                Remedy::EvictByRule(ObjectRef::new("MachineDrainRule", namespace, rule))
            }
            (Basis::Rule(_), None) => return vec![deletion],
            _ => Remedy::RemoveDrainLabel(self.template_or_pod()),
        }];
        // A deletion would pass the budget of a workload's pod by.
        remedies.extend(self.workload.is_none().then_some(deletion));
        remedies
    }

    /// For a Job's pod. Cluster API's own drain also waits for a finished pod, until it is deleted.
    pub fn wait_for_job(&self, is_drained_by_cluster_api: bool) -> Vec<Remedy> {
        let job = self
            .labels
            .get(JOB_NAME)
            .map(|name| ObjectRef::new("Job", &self.pod.namespace, name));
        let waiting = job.map(|job| Remedy::AwaitJob(job, is_drained_by_cluster_api));
        [Remedy::WaitForCompletion]
            .into_iter()
            .chain(waiting)
            .collect()
    }

    pub fn accept_local_data(&self, volumes: Vec<String>) -> Vec<Remedy> {
        vec![
            Remedy::MoveData,
            Remedy::AcceptDataLoss(self.template_or_pod(), volumes),
        ]
    }

    /// For the last Ready pod of a workload that has `replicas` pods, `healthy` of them Ready before the drain.
    pub fn keep_one_running(
        &self,
        replicas: usize,
        healthy: usize,
        budget: Option<&ObjectRef>,
        has_room: bool,
    ) -> Vec<Remedy> {
        let pacing = self.pacing(budget);
        let cure = match replicas {
            0 | 1 => {
                let scaling = self.scaling().filter(|_| has_room);
                let pace = scaling
                    .zip(pacing)
                    .map(|(scaling, pacing)| Remedy::Pace(Some(scaling), pacing));
                pace.or_else(|| self.ask_for_replica().filter(|_| has_room))
            }
            // A budget would keep the one Ready pod for ever.
            _ if healthy < 2 => Some(Remedy::RepairReplicas),
            _ => pacing.map(|pacing| Remedy::Pace(None, pacing)),
        };
        cure.into_iter().chain([Remedy::PlanForDowntime]).collect()
    }

    /// The object that a person would edit.
    pub fn owner(&self) -> Option<ObjectRef> {
        Some(pod::top_owner(self.workload.clone()?, self.labels))
    }

    /// Only a Deployment says whether its pods may run side by side. One more member of a StatefulSet may be a second
    /// database, or change a quorum.
    pub(crate) fn scaling(&self) -> Option<Scaling> {
        let terms = self
            .terms
            .filter(|terms| self.may_add_replica && !terms.runs_once && !terms.sets_node_name)?;
        Some(Scaling {
            workload: self.scalable()?.clone(),
            autoscaler: self.autoscaler.cloned(),
            replicas: i32::try_from(terms.replicas).ok()?.checked_add(1)?,
        })
    }

    /// Whatever owns a ReplicaSet would undo a change to its count.
    pub(crate) fn ask_for_replica(&self) -> Option<Remedy> {
        self.scalable()
            .filter(|it| it.kind == "ReplicaSet" && self.may_add_replica)?;
        self.owner().map(Remedy::AskForReplica)
    }

    fn pacing(&self, budget: Option<&ObjectRef>) -> Option<Pacing> {
        self.scalable()?;
        if let Some(budget) = budget {
            return Some(Pacing::Tighten(budget.clone()));
        }
        let selector = match self.terms.and_then(|terms| terms.selector.as_ref()) {
            Some(selector) => selector.to_string(),
            None => selector::text_of(&self.shared_labels()),
        };
        let budget = ObjectRef::new(
            "PodDisruptionBudget",
            &self.pod.namespace,
            self.owner()?.name,
        );
        (!selector.is_empty()).then_some(Pacing::Create(budget, selector))
    }

    fn scalable(&self) -> Option<&ObjectRef> {
        self.workload
            .as_ref()
            .filter(|it| !self.has_operator && is_scalable(it))
    }

    /// The workload, if a change to its template replaces its pods.
    fn template(&self) -> Option<ObjectRef> {
        let rolls = |it: &&ObjectRef| {
            it.kind == "StatefulSet" || self.terms.is_some_and(|terms| !terms.is_paused)
        };
        self.scalable().filter(rolls).cloned()
    }

    fn template_or_pod(&self) -> ObjectRef {
        self.template().unwrap_or_else(|| self.pod.clone())
    }

    /// The labels that all pods of the workload have, in every revision.
    fn shared_labels(&self) -> Labels {
        let mut labels = self.labels.clone();
        labels
            .retain(|key, _| !key.ends_with("-hash") && !LABELS_OF_ONE_POD.contains(&key.as_str()));
        labels
    }
}
