//! Volumes as the EBS CSI driver makes them, with the truth about each.

use serde_json::{Value, json};

use super::{Builder, Kind, tags};

pub struct PlacedVolume {
    pub id: String,
    /// The name and the reclaim policy of the PersistentVolume that the cluster has for it.
    pub persistent_volume: Option<(String, &'static str)>,
    /// It is the cluster's alone, unattached and not retained.
    pub may_go: bool,
    /// A PersistentVolume has it, though it is not the cluster's alone.
    pub is_adopted: bool,
}

pub fn csi_tags(cluster: &str, persistent_volume: &str) -> String {
    format!(
        "ebs.csi.aws.com/cluster=true kubernetes.io/cluster/{cluster}=owned KubernetesCluster={cluster} \
         CSIVolumeName={persistent_volume} kubernetes.io/created-for/pv/name={persistent_volume} \
         kubernetes.io/created-for/pvc/namespace=shop kubernetes.io/created-for/pvc/name=data"
    )
}

pub fn persistent_volume(id: &str, policy: &str) -> Value {
    json!({"spec": {
        "capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "gp3",
        "persistentVolumeReclaimPolicy": policy, "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": id},
    }})
}

impl Builder<'_> {
    pub fn csi_volume(&mut self, persistent_volume: &str) -> String {
        let marks = tags(&csi_tags(&self.network.kubernetes_name, persistent_volume));
        self.add(Kind::Volume, marks, |it| it.outlives_parent = true)
    }

    pub fn random_volume(&mut self, random: &mut fastrand::Rng) -> PlacedVolume {
        let name = format!("pvc-{:x}", random.u64(..));
        let id = self.csi_volume(&name);
        let cluster = self.network.kubernetes_name.clone();
        let volume = self.edit(&id);
        let mut policy = Some("Delete");
        let choice = random.u8(..10);
        match choice {
            0..3 => {}
            3 => policy = Some("Retain"),
            // A namesake's, and one of a namesake's at which somebody has pointed a PersistentVolume.
            4 => policy = None,
            5 => volume.tags = tags(&csi_tags(&cluster, "pvc-of-namesake")),
            // Another cluster's, whose PersistentVolume came with a restored backup.
            6 => volume.tags = tags(&csi_tags(&format!("{cluster}-2"), &name)),
            7 => volume.tags.extend(tags("kubernetes.io/cluster/heir=owned")),
            8 => volume
                .tags
                .retain(|_, value| *value != "owned" && *value != cluster),
            _ => volume.parent = "i-0e15e0000".into(),
        }
        PlacedVolume {
            id,
            persistent_volume: policy.map(|policy| (name, policy)),
            may_go: choice < 3,
            is_adopted: matches!(choice, 5..8),
        }
    }
}
