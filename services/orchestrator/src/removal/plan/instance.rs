//! The steps after the hook: Cluster API deletes the instance, then the Node goes.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use offramp_kinds::capi::{self, Cluster, DeletionStage, Machine};
use offramp_kinds::marks::{self, Annotations};
use offramp_kinds::records::{Handover, Outcome, Step};
use offramp_kinds::time;

use super::drain::CLUSTER_UNREACHABLE;
use super::{Action, Call, Plan, gate};
use crate::providers::Lookup;

/// How long the infrastructure of a Machine that vanished is waited for.
const PROOF_PATIENCE: Duration = Duration::from_secs(3600);

impl Plan<'_> {
    pub(super) fn after_handover(&mut self) -> Action {
        let world = self.world;
        let (cluster, machine) = (world.cluster.as_deref(), world.machine.as_deref());
        let Some(terms) = self.status.handover else {
            return self.hand_over(
                Outcome::Skipped,
                "MachineVanished",
                "the Machine vanished before its drain ended",
                Handover::default(),
            );
        };
        self.status.begin(Step::InstanceDeletion, self.now);
        // With the Machine gone too, a missing object may only mean that somebody stripped the finalizers.
        let missing = matches!(world.infrastructure, Lookup::Missing);
        if world.sighting.infrastructure_gone || (missing && machine.is_some()) {
            self.status
                .instance_gone_time
                .get_or_insert(MicroTime(self.now));
        }

        if let Some((cluster, machine)) = cluster.zip(machine) {
            let terms = self.tighten(terms, cluster, machine);
            let changes = self.annotations(terms, machine);
            if !changes.is_empty() {
                self.hold(Vec::new());
                return Action::Annotate(changes);
            }
            // Cluster API still drains a Machine whose infrastructure went first.
            if self.status.instance_gone_time.is_none()
                || machine.deletion_stage() <= DeletionStage::VolumeDetach
            {
                let action = self.hold(capi::machine_blockers(machine, Some(cluster)));
                let checking = terms.drained && !(terms.exclude_drain && terms.exclude_volume_wait);
                return if checking && cluster.is_probe_failing() {
                    Action::Call(Call::Preview)
                } else {
                    action
                };
            }
        }

        if self.status.instance_gone_time.is_some() {
            self.status
                .end(Step::InstanceDeletion, Outcome::Done, "", "", self.now);
        } else if missing || cluster.is_none() {
            let message = "the Machine vanished with no proof that its instance is gone, so no pod or volume is freed";
            self.status.end(
                Step::InstanceDeletion,
                Outcome::Skipped,
                "NoProof",
                message,
                self.now,
            );
        } else if self.status.outcome(Step::InstanceDeletion).is_none() {
            return self.await_proof();
        }
        self.delete_node(cluster, machine)
    }

    /// Cluster API repeats its check on every pass. Once that has passed, a link that breaks must not hold the Machine.
    fn tighten(&mut self, mut terms: Handover, cluster: &Cluster, machine: &Machine) -> Handover {
        let cut_off = terms.drained && self.is_cut_off(cluster);
        if cut_off {
            let message = "the drain had finished, and Cluster API cannot check it because the workload API is unreachable";
            self.status
                .note(Step::InstanceDeletion, CLUSTER_UNREACHABLE, message);
        }
        if cut_off || (terms.drained && machine.deletion_stage() > DeletionStage::VolumeDetach) {
            (terms.exclude_drain, terms.exclude_volume_wait) = (true, true);
        }
        *self.status.handover.insert(terms)
    }

    /// One patch, so that Cluster API never sees the hook gone without the exclusions.
    fn annotations(&self, terms: Handover, machine: &Machine) -> Annotations {
        let wanted = [
            (capi::EXCLUDE_DRAIN, terms.exclude_drain),
            (capi::EXCLUDE_VOLUME_WAIT, terms.exclude_volume_wait),
        ];
        let missing = wanted
            .into_iter()
            .filter(|(key, wanted)| *wanted && !machine.annotations().contains_key(*key));
        let exclusions = missing.map(|(key, _)| (key, Some(self.spec.machine_uid.clone())));
        exclusions
            .chain(marks::has_hook(machine).then_some((marks::HOOK, None)))
            .collect()
    }

    fn await_proof(&mut self) -> Action {
        let infrastructure = format!(
            "{} {}",
            self.spec.infrastructure.kind, self.spec.infrastructure.name
        );
        let message = format!("the Machine vanished, and {infrastructure} is not known to be gone");
        if self
            .status
            .started(Step::InstanceDeletion)
            .is_some_and(|start| time::elapsed(start, self.now) >= PROOF_PATIENCE)
        {
            self.status.begin(Step::NodeDeletion, self.now);
            return self.abandon("NoProof", &message);
        }
        self.waiting_for_cluster_api(
            &message,
            "Make sure that the instance is gone, then run kubectl offramp delete-node.",
        )
    }

    fn delete_node(&mut self, cluster: Option<&Cluster>, machine: Option<&Machine>) -> Action {
        self.status.begin(Step::NodeDeletion, self.now);
        let closed = cluster.map_or(
            Some(("ClusterGone", "the Cluster no longer exists")),
            |cluster| gate::closed(self.world, cluster),
        );
        let unknown = self.status.provider_id.is_empty().then_some((
            "NoNode",
            "the Machine has no providerID to find its Node by",
        ));
        if let Some((reason, message)) = closed.or(unknown) {
            self.status.end(
                Step::NodeDeletion,
                Outcome::Skipped,
                reason,
                message,
                self.now,
            );
        }
        match (self.status.outcome(Step::NodeDeletion), machine) {
            (None, _) => Action::Call(Call::DeleteNode),
            (_, Some(machine)) => self.hold(capi::machine_blockers(machine, cluster)),
            (_, None) => self.finish(),
        }
    }
}
