//! What becomes of a volume. AWS deletes some along with their instance. offramp deletes one only on request.
//!
//! Tags hold only a cluster's name, and a volume is in no VPC. So tags alone cannot tell a namesake's volume from this
//! cluster's, and its id must come from elsewhere: from the Cluster's own PersistentVolumes, or from a person.

use super::classify::Judge;
use super::interfaces::Parent;
use super::makers::has_csi_marks;
use super::verdict::{Actor, Verdict};
use crate::inventory::{Inventory, Kind, Resource};

/// The tags in which a provisioner writes the name of the PersistentVolume.
const PERSISTENT_VOLUME_TAGS: [&str; 2] = ["kubernetes.io/created-for/pv/name", "CSIVolumeName"];

/// The reclaim policy that the record notes for a volume, with the name of its PersistentVolume.
#[derive(Clone, Copy)]
pub(super) enum Reclaim<'a> {
    Delete(&'a str),
    Retain(&'a str),
}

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
            let why = match (self.names.claims(volume).objection(), self.reclaim(volume)) {
                (Some(tag), _) => format!("has tag {tag}"),
                (_, Some(Reclaim::Retain(name))) => format!("PersistentVolume {name} retains"),
                _ => continue,
            };
            if let Some(instance) = self.doomed_volumes.get(&volume.id) {
                self.endangered_volumes
                    .insert(instance.clone(), format!("{}, which {why}", volume.id));
            }
        }
    }

    /// The instance whose termination deletes this volume.
    pub(super) fn doomed_with(&self, volume: &Resource) -> Option<&Parent> {
        self.parents.get(self.doomed_volumes.get(&volume.id)?)
    }

    /// The instance in this VPC that has the volume.
    pub(super) fn holder_of(&self, volume: &Resource) -> Option<&Parent> {
        self.doomed_with(volume)
            .or_else(|| self.parents.get(&volume.instance))
    }

    pub(super) fn reclaim(&self, volume: &Resource) -> Option<Reclaim<'_>> {
        let noted = self.terms.noted_volumes.as_ref()?;
        let retained = noted
            .retain
            .get(&volume.id)
            .map(|name| Reclaim::Retain(name));
        retained.or_else(|| {
            noted
                .delete
                .get(&volume.id)
                .map(|name| Reclaim::Delete(name))
        })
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
            _ => self.judge_lasting_volume(volume, proof),
        }
    }

    /// For a volume that no instance takes with it.
    fn judge_lasting_volume(&self, volume: &Resource, proof: Verdict) -> Verdict {
        let claims = self.names.claims(volume);
        let is_named = self.terms.named_volumes.contains(&volume.id);
        let reclaim = self.reclaim(volume);
        let holds_data = format!("it holds data ({})", volume.label);
        if proof.is_foreign() {
            return match (reclaim, claims.objection()) {
                (Some(Reclaim::Delete(name) | Reclaim::Retain(name)), None) => Verdict::kept(
                    format!(
                        "PersistentVolume {name} had it, but it has no tag of this cluster; {holds_data}"
                    ),
                    "",
                ),
                _ => proof,
            };
        }
        if let Some(vpc) = self.namesake_with(volume).filter(|_| !is_named) {
            return Verdict::foreign(
                format!("the Cluster had no such PersistentVolume, and a namesake runs in {vpc}"),
                "",
            );
        }
        let request = match reclaim {
            _ if claims.objection().is_some() => Err(String::new()),
            _ if is_named => self.by_id(volume),
            Some(Reclaim::Delete(name)) => self.by_policy(volume, name),
            Some(Reclaim::Retain(name)) => Err(format!(", and PersistentVolume {name} retains it")),
            None if self.terms.options.delete_volumes => {
                Err(", and the record notes no reclaim policy for it".to_owned())
            }
            None => Err(String::new()),
        };
        match request.and_then(|why| Ok((why, self.actor_for(volume)?))) {
            Ok((why, actor)) => Verdict::owned(actor, proof.evidence)
                .made_by(proof.maker)
                .with_note(&why),
            Err(why) if proof.is_owned() => proof.but(&(holds_data + &why), ""),
            Err(why) => Verdict::kept(proof.evidence, "").with_note(&(holds_data + &why)),
        }
    }

    /// The VPC of a running cluster of the same name, if the volume is more likely that one's.
    fn namesake_with(&self, volume: &Resource) -> Option<&String> {
        let is_reading_complete = self
            .terms
            .noted_volumes
            .as_ref()
            .is_some_and(|it| it.is_complete());
        let is_unknown_here = self.reclaim(volume).is_none() && self.holder_of(volume).is_none();
        self.namesakes_vpc
            .as_ref()
            .filter(|_| is_unknown_here && (is_reading_complete || !volume.instance.is_empty()))
    }

    /// Why the named volume goes, or else the end of a sentence on why it stays.
    fn by_id(&self, volume: &Resource) -> Result<String, String> {
        if !has_csi_marks(volume) {
            return Err(", and lacks the marks of the EBS CSI driver".to_owned());
        }
        let mut why = "it was named by its id".to_owned();
        if let Some((namespace, name)) = volume
            .tag("kubernetes.io/created-for/pvc/namespace")
            .zip(volume.tag("kubernetes.io/created-for/pvc/name"))
        {
            why += &format!("; it was made for the claim {namespace}/{name}");
        }
        if let Some(Reclaim::Retain(name)) = self.reclaim(volume) {
            why += &format!("; PersistentVolume {name} retained it");
        }
        if let Some(vpc) = &self.namesakes_vpc {
            why += &format!("; a cluster of this name runs in {vpc}, and may still need it");
        }
        Ok(why)
    }

    /// Likewise for a volume whose PersistentVolume had the reclaim policy Delete. Anybody who may create a
    /// PersistentVolume can point it at any volume, so the volume's own tags must name it too.
    fn by_policy(&self, volume: &Resource, name: &str) -> Result<String, String> {
        if !was_made_for(volume, name) {
            return Err(format!(
                ", and its tags do not name PersistentVolume {name}, which had it"
            ));
        }
        let policy = format!("PersistentVolume {name} had the reclaim policy Delete");
        match self.terms.options.delete_volumes {
            true => Ok(policy),
            false => Err(format!(
                "; {policy}, so the opt-in delete-volumes covers it"
            )),
        }
    }

    /// Only an unattached volume can go. One that is about to come free waits for AWS.
    fn actor_for(&self, volume: &Resource) -> Result<Actor, String> {
        match (volume.instance.as_str(), volume.state.as_str()) {
            ("", "available") => Ok(Actor::Offramp),
            ("", "in-use") => Ok(Actor::Aws),
            ("", state) => Err(format!(", and its state is {state}")),
            _ if self
                .holder_of(volume)
                .is_some_and(|it| it.verdict.is_owned()) =>
            {
                Ok(Actor::Aws)
            }
            (instance, _) => Err(format!(", and is attached to {instance}")),
        }
    }
}

/// Whether the volume's own tags name that PersistentVolume, and no other.
pub(super) fn was_made_for(volume: &Resource, persistent_volume: &str) -> bool {
    let mut tagged = PERSISTENT_VOLUME_TAGS
        .iter()
        .filter_map(|key| volume.tag(key))
        .peekable();
    tagged.peek().is_some() && tagged.all(|name| name == persistent_volume)
}
