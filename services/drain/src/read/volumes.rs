//! Finds out which claim each attached volume belongs to, in the background.
//!
//! The drain does not wait for the volumes of pods that stay, and needs the claims to tell which those are. A volume
//! that is not known yet is waited for, so a slow or failed read never ends the wait early. Nothing is read until the
//! pods have left, and then only for the volumes that are still attached.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::Api;
use offramp::Failure;
use offramp_clusters::WorkloadCluster;
use offramp_disruption::pod;
use tokio::task::JoinSet;

use crate::read::{Key, KnownVolumes, Observation, Volume};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Lookup {
    Volume(String),
    Claim(Key),
}

/// A PersistentVolume and its name. None for a claim that has no volume.
type Found = Option<(String, Volume)>;

pub(crate) struct VolumeReader {
    workload: Arc<WorkloadCluster>,
    known: Arc<KnownVolumes>,
    started: BTreeSet<Lookup>,
    reads: JoinSet<Result<Found, Failure>>,
}

impl VolumeReader {
    pub(crate) fn new(workload: Arc<WorkloadCluster>) -> Self {
        Self {
            workload,
            known: Arc::default(),
            started: BTreeSet::new(),
            reads: JoinSet::new(),
        }
    }

    pub(crate) fn known(&self) -> Arc<KnownVolumes> {
        self.known.clone()
    }

    pub(crate) fn read_missing(&mut self, observed: &Observation) {
        let attached = observed
            .attachments
            .iter()
            .filter_map(|it| it.spec.source.persistent_volume_name.clone());
        let mut lookups: Vec<_> = attached.map(Lookup::Volume).collect();
        // The Node lists a volume that no attachment explains, so go through the claims of the pods that stay.
        if observed.listed_volumes().len() > lookups.len() {
            for pod in &observed.pods {
                let claims = pod::named_claims(pod).chain(pod::ephemeral_claims(pod));
                lookups.extend(
                    claims.map(|claim| Lookup::Claim((pod::namespace(pod).to_owned(), claim))),
                );
            }
        }
        for lookup in lookups {
            if self.started.insert(lookup.clone()) {
                self.reads
                    .spawn(read_until_answered(self.workload.clone(), lookup));
            }
        }
    }

    /// Returns once more is known.
    pub(crate) async fn changed(&mut self) {
        let Some(Ok(result)) = self.reads.join_next().await else {
            return std::future::pending().await;
        };
        let known = Arc::make_mut(&mut self.known);
        match result {
            Ok(found) => known.by_name.extend(found),
            Err(failure) => known.denial = Some(failure.message),
        }
    }
}

async fn read_until_answered(
    workload: Arc<WorkloadCluster>,
    lookup: Lookup,
) -> Result<Found, Failure> {
    loop {
        match read(&workload, &lookup).await {
            Err(failure) if failure.is_transient() => tokio::time::sleep(PAUSE_AFTER_FAILURE).await,
            result => return result,
        }
    }
}

async fn read(workload: &WorkloadCluster, lookup: &Lookup) -> Result<Found, Failure> {
    let name = match lookup {
        Lookup::Volume(name) => Some(name.clone()),
        Lookup::Claim((namespace, name)) => {
            let claim: Option<PersistentVolumeClaim> =
                workload.view.look_up_in(namespace, name).await?;
            claim.and_then(|claim| claim.spec?.volume_name)
        }
    };
    let Some(name) = name else { return Ok(None) };
    let volumes = Api::<PersistentVolume>::all(workload.client.clone());
    let volume = workload.view.look_up(&volumes, &name).await?;
    let spec = volume.and_then(|volume| volume.spec).unwrap_or_default();
    let volume = Volume {
        attached_as: spec
            .csi
            .map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle)),
        claim: spec
            .claim_ref
            .and_then(|claim| claim.namespace.zip(claim.name)),
    };
    Ok(Some((name, volume)))
}
