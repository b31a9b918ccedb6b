//! What becomes of a volume. offramp has no call that deletes one, but AWS deletes some along with their instance.

use super::classify::Judge;
use super::interfaces::Parent;
use super::verdict::{Actor, Verdict};
use crate::inventory::{Inventory, Kind, Resource};

impl Judge {
    /// Fills in `doomed_volumes` and `endangered_volumes`.
    pub(super) fn learn_volumes(&mut self, inventory: &Inventory) {
        for instance in inventory.of_kind(Kind::Instance) {
            for volume in &instance.doomed_volumes {
                self.doomed_volumes
                    .insert(volume.clone(), instance.id.clone());
            }
        }
        for volume in inventory.of_kind(Kind::Volume) {
            let instance = self.doomed_volumes.get(&volume.id);
            if let Some((instance, tag)) = instance.zip(self.names.claims(volume).objection()) {
                self.endangered_volumes.insert(
                    instance.clone(),
                    format!("{}, which has tag {tag}", volume.id),
                );
            }
        }
    }

    /// The instance whose termination deletes this volume.
    pub(super) fn doomed_with(&self, volume: &Resource) -> Option<&Parent> {
        self.parents.get(self.doomed_volumes.get(&volume.id)?)
    }

    pub(super) fn judge_volume(&self, volume: &Resource) -> Verdict {
        let proof = self.proof(volume);
        let size = &volume.label;
        match self.doomed_with(volume) {
            Some(instance) if instance.verdict.is_owned() => Verdict::owned(
                Actor::Aws,
                format!(
                    "AWS deletes it with {}, and its data ({size}) is lost",
                    instance.reference
                ),
            )
            .made_by(proof.maker),
            Some(instance) if instance.verdict.is_kept() => Verdict::kept(
                format!(
                    "it holds data ({size}), which is lost if {} is terminated",
                    instance.reference
                ),
                "",
            )
            .made_by(proof.maker),
            _ if proof.is_foreign() => proof,
            _ if proof.is_owned() => proof.but(&format!("it holds data ({size})"), ""),
            _ => Verdict::kept(proof.evidence, "").with_note(&format!("it holds data ({size})")),
        }
    }
}
