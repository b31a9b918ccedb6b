//! Everything that a plan depends on.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use offramp::Failure;
use offramp::scale_planner::v1::{self as api, Strategy};
use offramp_disruption::class::Surroundings;
use offramp_kinds::capi::Machine;
use serde::{Deserialize, de::DeserializeOwned};

pub struct Snapshot {
    /// The set's, deleting ones included.
    pub(crate) machines: Vec<Machine>,
    /// The set's own deletion order.
    pub(crate) own_strategy: Strategy,
    /// The plan whose marks are not stale.
    pub(crate) current_plan: Option<String>,
    /// Or why it could not be read.
    pub(crate) workload: Result<Arc<Workload>, String>,
}

#[derive(Default)]
pub(crate) struct Workload {
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub budgets: Vec<PodDisruptionBudget>,
    pub volumes: Vec<PersistentVolume>,
    pub surroundings: Surroundings,
}

impl Snapshot {
    pub fn decode(sent: &api::Snapshot) -> Result<Self, Failure> {
        let workload = Workload {
            nodes: items("nodes", &sent.nodes)?,
            pods: items("pods", &sent.pods)?,
            budgets: items("pod_disruption_budgets", &sent.pod_disruption_budgets)?,
            volumes: items("persistent_volumes", &sent.persistent_volumes)?,
            surroundings: Surroundings::default(),
        };
        let workload = if sent.nodes.is_empty() {
            Err("the snapshot has no Nodes".to_owned())
        } else {
            Ok(Arc::new(workload))
        };
        Ok(Self {
            machines: items("machines", &sent.machines)?,
            own_strategy: Strategy::Random,
            current_plan: None,
            workload,
        })
    }
}

fn items<K: DeserializeOwned>(field: &str, json: &[u8]) -> Result<Vec<K>, Failure> {
    #[derive(Deserialize)]
    struct List<K> {
        items: Vec<K>,
    }
    if json.is_empty() {
        return Ok(Vec::new());
    }
    // The parser's own message may quote a pod's environment.
    let malformed = |error: serde_json::Error| {
        Failure::invalid(format!(
            "the snapshot's {field} is not a JSON list of that kind: see line {}, column {}",
            error.line(),
            error.column()
        ))
    };
    Ok(serde_json::from_slice::<List<K>>(json)
        .map_err(malformed)?
        .items)
}
