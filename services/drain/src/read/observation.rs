//! Everything about the cluster that a decision reads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{AttachedVolume, Node, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use offramp::Failure;
use offramp_clusters::HashSelector;
use offramp_disruption::withdrawal::{LabelRule, Route};
use offramp_disruption::{budget::Budget, class::Surroundings};

use crate::read::JobFates;

/// A namespace and a name.
pub(crate) type Key = (String, String);

#[derive(Clone, Debug, Default)]
pub(crate) struct Observation {
    pub node: Arc<Node>,
    /// By namespace and name.
    pub pods: Vec<Arc<Pod>>,
    pub budgets: Vec<Budget>,
    /// Those of this Node.
    pub attachments: Vec<Arc<VolumeAttachment>>,
    pub surroundings: Arc<Surroundings>,
    pub jobs: JobFates,
    pub details: Arc<Details>,
    /// By UID, the pods that this replica's drains are isolating, each with the version that is patched.
    pub isolating: BTreeMap<String, Option<u64>>,
}

impl Observation {
    pub(crate) fn listed_volumes(&self) -> &[AttachedVolume] {
        let status = self.node.status.as_ref();
        status
            .and_then(|status| status.volumes_attached.as_deref())
            .unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Volume {
    /// Its name in a Node's `volumesAttached`.
    pub attached_as: Option<String>,
    pub claim: Option<Key>,
}

/// Something that a decision would like the next observation to have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wanted {
    Deployment(Key),
    /// That Deployment, kept current.
    Changes(Key),
    /// That Deployment and its pods on all Nodes, both kept current.
    Pods(Key),
    /// The Services and NetworkPolicies of this namespace that select on `pod-template-hash`.
    HashSelectors(String),
    /// The Services of this namespace, read again from time to time.
    Routes(String),
    /// What else goes by the labels of this namespace's pods, read again from time to time.
    LabelRules(String),
    /// The isolated pods of this Deployment's namespace, kept current. Its own selector may miss a withdrawn one.
    Isolated(Key),
    /// The access modes of a PersistentVolumeClaim.
    Claim(Key),
    /// The PersistentVolume of this name.
    Volume(String),
    /// The PersistentVolume of this claim.
    VolumeOf(Key),
}

/// The answers to [`Wanted`] so far. A key is absent until its read is answered, and `Ok(None)` means that the object
/// does not exist.
#[derive(Clone, Debug, Default)]
pub(crate) struct Details {
    pub deployments: BTreeMap<Key, Result<Option<Arc<Deployment>>, Failure>>,
    /// Deployments whose reads keep failing.
    pub unreadable: BTreeSet<Key>,
    /// By Deployment: the pods that its selector matches.
    pub pods: BTreeMap<Key, Result<Vec<Arc<Pod>>, Failure>>,
    /// By namespace.
    pub hash_selectors: BTreeMap<String, Result<Vec<HashSelector>, Failure>>,
    /// By namespace.
    pub routes: BTreeMap<String, Result<Arc<[Route]>, Failure>>,
    /// By namespace.
    pub label_rules: BTreeMap<String, Result<Arc<[LabelRule]>, Failure>>,
    /// By Deployment: the isolated pods of its namespace.
    pub isolated: BTreeMap<Key, Vec<Arc<Pod>>>,
    /// By claim.
    pub access_modes: BTreeMap<Key, Result<Option<Vec<String>>, Failure>>,
    /// By name.
    pub volumes: BTreeMap<String, Volume>,
    /// Why a volume or its claim cannot be read, if waiting will not help.
    pub volume_denial: Option<String>,
}
