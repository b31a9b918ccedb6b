//! Building snapshots: watches for what changes, single reads for what does not.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::{policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment};
use kube::{Api, Client, ResourceExt};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{Mirror, Workload, ask};
use offramp_disruption::class::{self, Surroundings};
use offramp_disruption::{budget::Budget, pod, rules::Rules};
use offramp_kinds::api::Readable;

use crate::snapshot::{Key, Lookups, Snapshot, Volume};

pub(crate) struct Observer {
    client: Client,
    budgets: Mirror<PodDisruptionBudget>,
    attachments: Mirror<VolumeAttachment>,
    lookups: Arc<Lookups>,
    daemon_sets_read: BTreeSet<Key>,
    claims_read: BTreeSet<Key>,
}

impl Observer {
    pub(crate) fn new(workload: &Workload, rules: Rules) -> Self {
        let surroundings = Surroundings {
            rules,
            ..Surroundings::default()
        };
        Self {
            client: workload.client.clone(),
            budgets: workload.budgets(),
            attachments: workload.attachments(),
            lookups: Arc::new(Lookups {
                surroundings,
                ..Lookups::default()
            }),
            daemon_sets_read: BTreeSet::new(),
            claims_read: BTreeSet::new(),
        }
    }

    pub(crate) async fn changed(&mut self) {
        tokio::select! {
            () = self.budgets.changed() => {}
            () = self.attachments.changed() => {}
        }
    }

    pub(crate) async fn snapshot(
        &mut self,
        node: Arc<Node>,
        pods: Vec<Arc<Pod>>,
    ) -> Result<Snapshot, Failure> {
        self.read_surroundings(&pods).await?;
        // kubectl needs neither right. Without them the API server still guards each eviction, and the
        // Node's status still lists its volumes.
        let namespaces: BTreeSet<&str> = pods.iter().map(|pod| pod::namespace(pod)).collect();
        let relevant = |budget: &PodDisruptionBudget| {
            namespaces.contains(budget.metadata.namespace.as_deref().unwrap_or_default())
        };
        let budgets = select_if_allowed(&self.budgets, relevant).await?;
        let name = node.name_any();
        let attachments = select_if_allowed(&self.attachments, |attachment| {
            attachment.spec.node_name == name
        })
        .await?;

        let listed = node
            .status
            .as_ref()
            .and_then(|status| status.volumes_attached.as_ref())
            .map_or(0, Vec::len);
        if self.lookups.volumes_forbidden.is_none() {
            match self.read_volumes(&pods, &attachments, listed).await {
                Err(failure) if failure.reason == ErrorReason::MissingPermission => {
                    Arc::make_mut(&mut self.lookups).volumes_forbidden = Some(failure.message);
                }
                result => result?,
            }
        }
        let budgets = budgets
            .iter()
            .filter_map(|budget| Budget::new(budget))
            .collect();
        Ok(Snapshot {
            node,
            pods,
            budgets,
            attachments,
            lookups: self.lookups.clone(),
        })
    }

    async fn read_surroundings(&mut self, pods: &[Arc<Pod>]) -> Result<(), Failure> {
        for pod in pods {
            if let Some(owner) =
                class::daemon_set(pod).filter(|owner| !self.daemon_sets_read.contains(owner))
            {
                let daemon_sets = Api::<DaemonSet>::namespaced(self.client.clone(), &owner.0);
                if read(&daemon_sets, &owner.1).await?.is_none() {
                    Arc::make_mut(&mut self.lookups)
                        .surroundings
                        .missing_daemon_sets
                        .insert(owner.clone());
                }
                self.daemon_sets_read.insert(owner);
            }
            let (name, known) = (pod::namespace(pod), &self.lookups.surroundings);
            if known.rules.need_namespace_labels() && !known.namespace_labels.contains_key(name) {
                let namespace = read(&Api::<Namespace>::all(self.client.clone()), name).await?;
                let labels = namespace
                    .and_then(|namespace| namespace.metadata.labels)
                    .unwrap_or_default();
                Arc::make_mut(&mut self.lookups)
                    .surroundings
                    .namespace_labels
                    .insert(name.to_owned(), labels);
            }
        }
        Ok(())
    }

    async fn read_volumes(
        &mut self,
        pods: &[Arc<Pod>],
        attachments: &[Arc<VolumeAttachment>],
        listed: usize,
    ) -> Result<(), Failure> {
        let mut names: Vec<String> = attachments
            .iter()
            .filter_map(|it| it.spec.source.persistent_volume_name.clone())
            .collect();
        // The Node lists a volume that no attachment explains, so go through the pods' claims.
        if listed > names.len() {
            for pod in pods {
                let claims = Api::<PersistentVolumeClaim>::namespaced(
                    self.client.clone(),
                    pod::namespace(pod),
                );
                for claim in pod::named_claims(pod).chain(pod::ephemeral_claims(pod)) {
                    if self
                        .claims_read
                        .insert((pod::namespace(pod).to_owned(), claim.clone()))
                    {
                        names.extend(
                            read(&claims, &claim)
                                .await?
                                .and_then(|claim| claim.spec?.volume_name),
                        );
                    }
                }
            }
        }
        for name in names {
            if !self.lookups.volumes.contains_key(&name) {
                let volume =
                    read(&Api::<PersistentVolume>::all(self.client.clone()), &name).await?;
                let spec = volume.and_then(|volume| volume.spec).unwrap_or_default();
                let attached_as = spec
                    .csi
                    .map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle));
                let claim = spec
                    .claim_ref
                    .and_then(|claim| claim.namespace.zip(claim.name));
                Arc::make_mut(&mut self.lookups)
                    .volumes
                    .insert(name, Volume { attached_as, claim });
            }
        }
        Ok(())
    }
}

/// The name comes from another object, which may hold one that no object can have.
async fn read<K: Readable>(api: &Api<K>, name: &str) -> Result<Option<K>, Failure> {
    if text::check_name("", name).is_err() {
        return Ok(None);
    }
    ask(
        &format!("reading {} {name}", K::kind(&())),
        api.get_opt(name),
    )
    .await
}

async fn select_if_allowed<K: Readable>(
    mirror: &Mirror<K>,
    wanted: impl Fn(&K) -> bool,
) -> Result<Vec<Arc<K>>, Failure> {
    match mirror.synced().await {
        Ok(()) => Ok(mirror.select(wanted)),
        Err(failure) if failure.reason == ErrorReason::MissingPermission => Ok(Vec::new()),
        Err(failure) => Err(failure),
    }
}
