//! The rulebook's remedies for a trouble, from a model's data.

use offramp::drain::v1::SurgeMode;
use offramp_disruption::eligibility::Shortfall;
use offramp_disruption::remedies::{Leaver, Reader, Remedy};
use offramp_kinds::kubectl::annotate;
use offramp_kinds::marks::{self, surge};

use super::Reporter;
use crate::trouble::Ground;
use crate::{Lack, PodId, Trouble, TroubleKind};

const READER: Reader = Reader::AtWorkloadCluster;

impl Reporter<'_> {
    pub(super) fn remedy(&self, trouble: &Trouble) -> String {
        let (model_pod, leaver) = (&self.model.pods[trouble.pod], self.leaver(trouble.pod));
        let remedies = match trouble.kind {
            TroubleKind::Refused(refused) => self.verdict(trouble, refused).remedies,
            TroubleKind::SeveralBudgets => self.overlap(trouble).remedies,
            TroubleKind::Stranded(Lack::Gate) => vec![Remedy::LiftGate],
            TroubleKind::Stranded(Lack::Predecessor) => vec![Remedy::RepairReplicas],
            TroubleKind::Stranded(_) | TroubleKind::Preempted(_) => vec![Remedy::MakeRoom],
            TroubleKind::KeepsReturning => leaver.skip(),
            TroubleKind::WaitsForNewNode(_) => vec![Remedy::NewNodesFirst],
            TroubleKind::CompletedAndStays => vec![Remedy::DeleteFinishedPod(leaver.pod)],
            TroubleKind::Denied(it) if it.ground == Ground::LastPod => {
                [self.denial_remedies(it), self.keep_one_running(trouble)].concat()
            }
            TroubleKind::Denied(denial) => return self.denial_remedy(denial),
            TroubleKind::NeverCompletes => leaver.stop_waiting(&model_pod.class.basis, true),
            TroubleKind::StuckTerminating => vec![Remedy::FreeStuckPod(leaver.pod)],
            TroubleKind::Outage => self.keep_one_running(trouble),
            TroubleKind::Lost => vec![Remedy::RunUnderController, Remedy::AcceptLoss(leaver.pod)],
            TroubleKind::LosesLocalData => {
                let trimmed = model_pod.trimmed;
                leaver.accept_local_data(
                    [&trimmed.safe_volumes[..], &trimmed.local_volumes[..]].concat(),
                )
            }
            TroubleKind::RestartsJob | TroubleKind::FailsJob => {
                leaver.wait_for_job(model_pod.surge.is_none())
            }
        };
        READER.offer(&remedies)
    }

    pub(super) fn leaver(&self, pod: PodId) -> Leaver<'_> {
        let (model, owner) = (self.model, self.model.owner(pod));
        let has_exclusive_claim = model.pods[pod]
            .volumes
            .iter()
            .any(|it| it.exclusive_mode.is_some());
        let knows_each_volume =
            model.pods[pod].volumes.len() == model.pods[pod].trimmed.claims.len();
        Leaver {
            pod: model.pod_ref(pod),
            labels: &model.identity(pod).labels,
            workload: owner.map(|it| it.workload.clone()),
            has_operator: owner.is_some_and(|it| it.is_operator),
            terms: model.deployment(pod),
            may_add_replica: knows_each_volume
                && !has_exclusive_claim
                && !model.tolerates_cordon(pod)
                && model.why_no_extra_pod(pod).is_none(),
            autoscaler: owner.and_then(|it| model.snapshot.pod_autoscalers.get(&it.workload)),
            rule_namespace: Some(self.rule_namespace).filter(|it| !it.is_empty()),
        }
    }

    /// Whether a surge would cure the trouble. If so the text says how to turn surge on, and if not it says why. The
    /// text is empty for kinds of trouble that surge never helps with.
    pub(super) fn about_surge(&self, trouble: &Trouble) -> (bool, String) {
        let (mode, shortfall) = match trouble.kind {
            TroubleKind::Refused(it) if it.refusal.surge_may_cure() => {
                let budget = self.model.budget(it.budget);
                let shortfall = Shortfall::of(budget, it.healthy);
                (
                    "when-blocked",
                    shortfall.map(|why| why.explain(budget, it.healthy)),
                )
            }
            TroubleKind::Outage => ("always", None),
            TroubleKind::Denied(it) if it.ground == Ground::LastPod => ("always", None),
            _ => return (false, String::new()),
        };
        let pod = trouble.pod;
        let terms = self
            .model
            .deployment(pod)
            .filter(|_| self.model.check_surge(pod).is_ok());
        if terms.is_some_and(|it| it.runs_once && it.mode.is_none()) {
            return (
                false,
                "it is a single replica with a port of the host, so it may have to run alone"
                    .to_owned(),
            );
        }
        if trouble.kind.refusal().is_some() && self.model.budget_that_loses(pod).is_some() {
            return (
                false,
                "its budget would not select the extra pod".to_owned(),
            );
        }
        let Some(owner) = self.model.owner(pod).filter(|_| trouble.has_room_to_surge) else {
            let why = self.model.check_surge(pod).err().or(shortfall);
            return (
                false,
                why.unwrap_or("one extra pod would find no Node".to_owned()),
            );
        };
        let mut steps = Vec::new();
        if self.model.deployment(pod).and_then(|terms| terms.mode) != Some(SurgeMode::Always) {
            steps.push(annotate(
                &owner.workload,
                &[&format!("{}={mode}", surge::MODE)],
            ));
        }
        if self.model.pods[pod].surge.is_none() {
            steps.push(format!(
                "drain with kubectl offramp drain, or label the Cluster {}=manage",
                marks::MODE
            ));
        }
        (true, steps.join(" and "))
    }

    pub(super) fn keep_one_running(&self, trouble: &Trouble) -> Vec<Remedy> {
        let (model, replicas) = (self.model, self.replicas(trouble.pod));
        let budget = model
            .budgets_of(trouble.pod)
            .next()
            .map(|it| &model.budget(it).object);
        self.leaver(trouble.pod).keep_one_running(
            replicas.all,
            replicas.healthy,
            budget,
            !trouble.lacks_room,
        )
    }
}
