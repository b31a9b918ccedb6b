//! Everything about the cluster that a decision reads.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use offramp_disruption::{budget::Budget, class::Surroundings};

/// A namespace and a name.
pub(crate) type Key = (String, String);

#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub node: Arc<Node>,
    /// By namespace and name.
    pub pods: Vec<Arc<Pod>>,
    pub budgets: Vec<Budget>,
    /// Those of this Node.
    pub attachments: Vec<Arc<VolumeAttachment>>,
    pub lookups: Arc<Lookups>,
}

/// Objects that are read once, when a pod or an attachment first refers to them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lookups {
    pub surroundings: Surroundings,
    /// By PersistentVolume.
    pub volumes: BTreeMap<String, Volume>,
    /// The right that is missing to tell whose a volume is.
    pub volumes_forbidden: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Volume {
    /// Its name in a Node's `volumesAttached`.
    pub attached_as: Option<String>,
    pub claim: Option<Key>,
}
