//! A maintenance's marks on a Node.
//!
//! A *request* is one NodeMaintenance, or one `kubectl offramp maintain`. It has a *hold* on each of its Nodes, and
//! one annotation stores them all. The cordon, the taints and the labels follow from the holds, and change in the same
//! patch. So a Node is never out with nobody on record as holding it, and the last release restores it.

mod restore;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use offramp::drain::v1::{Hold, HoldStage, NodeState};
use offramp::{Failure, text};
pub use restore::{Restoration, released};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::FIELD_MANAGER;
use crate::node::{EXCLUDE_FROM_LOAD_BALANCERS, NodeExt, closing_taint};
use crate::{creation_time, is_deleting, time};

/// On a Node: the annotation with the holds, and the key of the taint. On a NodeMaintenance: the finalizer.
pub const MAINTENANCE: &str = "offramp.dev/maintenance";
/// On a Node, as a label. Its value is a request's name.
pub const DRAINED: &str = "offramp.dev/drained";
/// On a NodeMaintenance, set by its owner: Nodes that were deleted while they were out, and will not be back.
pub const GONE_NODES: &str = "offramp.dev/gone-nodes";
/// On a Machine. A MachineHealthCheck leaves it alone.
pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
/// The value of each mark whose key others use too. Only a mark with this value is taken off.
pub const OWN_VALUE: &str = "offramp-maintenance";
/// The name of the holds that removals have on their Nodes. No namespace has a dot, so no other request has this name.
pub const REMOVAL_REQUEST: &str = "offramp.dev/removal";
/// The name is a label's value.
pub const MAX_REQUEST_NAME_LENGTH: usize = 63;

const CONTROL_PLANE_ROLES: [&str; 2] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
];
const ZONE: &str = "topology.kubernetes.io/zone";
const AUTOSCALERS_REMOVAL_TAINTS: [&str; 2] =
    ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    /// The cordon is offramp's.
    cordoned: bool,
    /// By the request's name.
    pub holds: BTreeMap<String, Hold>,
}

pub fn taint() -> Taint {
    Taint {
        key: MAINTENANCE.into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    }
}

fn soft_taint() -> Taint {
    Taint {
        effect: "PreferNoSchedule".into(),
        value: Some(OWN_VALUE.into()),
        ..closing_taint()
    }
}

/// `NAME` or `NAMESPACE/NAME`.
pub fn check_request_name(request: &str) -> Result<(), Failure> {
    if let Some((namespace, _)) = request.rsplit_once('/') {
        text::check_name("the request's namespace", namespace)?;
    }
    let name = label_value(request);
    if name.len() > MAX_REQUEST_NAME_LENGTH {
        return Err(Failure::invalid(format!(
            "the request's name is longer than {MAX_REQUEST_NAME_LENGTH} characters"
        )));
    }
    text::check_name("the request's name", name)
}

fn label_value(request: &str) -> &str {
    request.rsplit_once('/').map_or(request, |(_, name)| name)
}

/// Whether the Node has any mark of a maintenance, even one whose holds have been lost.
pub fn is_marked(node: &Node) -> bool {
    node.annotations().contains_key(MAINTENANCE)
        || node.has_taint(&taint())
        || node.taints().contains(&soft_taint())
}

/// A Node whose holds cannot be read shows none. Its cordon and its taint still make it count as out.
pub fn state(node: &Node, is_machine_deleting: bool) -> NodeState {
    let (labels, marks) = (node.labels(), Marks::of(node).unwrap_or_default());
    let is_being_scaled_down = node
        .taints()
        .iter()
        .any(|it| AUTOSCALERS_REMOVAL_TAINTS.contains(&it.key.as_str()));
    let info = node.status.as_ref().and_then(|it| it.node_info.as_ref());
    NodeState {
        name: node.name_any(),
        uid: node.uid().unwrap_or_default(),
        version: node
            .resource_version()
            .and_then(|it| it.parse().ok())
            .unwrap_or_default(),
        provider_id: node.provider_id().to_owned(),
        create_time: creation_time(node).map(time::to_proto),
        selected: false,
        zone: labels.get(ZONE).cloned().unwrap_or_default(),
        control_plane: is_control_plane(node),
        ready: node.is_ready(),
        ready_change_time: node.ready_transition_time().map(time::to_proto),
        cordoned: node.is_cordoned(),
        tainted: node.has_taint(&taint()),
        leaving: is_machine_deleting || is_deleting(node) || is_being_scaled_down,
        boot_id: info.map(|it| it.boot_id.clone()).unwrap_or_default(),
        drained_for: marks.drained_for(node).unwrap_or_default().to_owned(),
        holds: marks.holds,
    }
}

pub fn is_control_plane(node: &Node) -> bool {
    CONTROL_PLANE_ROLES
        .iter()
        .any(|role| node.labels().contains_key(*role))
}

impl Marks {
    pub fn of(node: &Node) -> Result<Self, serde_json::Error> {
        node.annotations()
            .get(MAINTENANCE)
            .map_or(Ok(Self::default()), |text| serde_json::from_str(text))
    }

    /// A hold with no stage is removed.
    pub fn set(&mut self, request: &str, hold: Hold) {
        match hold.stage() {
            HoldStage::Unspecified => self.holds.remove(request),
            _ => self.holds.insert(request.to_owned(), hold),
        };
    }

    pub fn any(&self, is_wanted: impl Fn(HoldStage) -> bool) -> bool {
        self.holds.values().any(|hold| is_wanted(hold.stage()))
    }

    /// The merge patch that gives the Node these holds, and all that follows from them. It applies only to this version
    /// of the Node, which must have its `managedFields`. A Node that is leaving is not given back: it keeps the cordon,
    /// which its remover relies on, and stays out of the load balancers.
    pub fn patch(&self, node: &Node, is_leaving: bool) -> Value {
        let is_out = self.any(HoldStage::is_out);
        let is_own_cordon = !node.is_cordoned() || (self.cordoned && !is_cordoned_by_another(node));
        let mut spec = json!({"taints": self.taints(node)});
        if is_own_cordon && (is_out || (self.cordoned && !is_leaving)) {
            spec["unschedulable"] = json!(is_out.then_some(true));
        }

        let mut labels = json!({DRAINED: self.drained_for(node).map(label_value)});
        let is_empty = self.any(|stage| stage.is_out() && stage >= HoldStage::Emptied);
        match node.labels().get(EXCLUDE_FROM_LOAD_BALANCERS) {
            None if is_empty => labels[EXCLUDE_FROM_LOAD_BALANCERS] = json!(OWN_VALUE),
            Some(value) if value == OWN_VALUE && !is_out && !is_leaving => {
                labels[EXCLUDE_FROM_LOAD_BALANCERS] = Value::Null
            }
            _ => {}
        }

        let stored = Self {
            cordoned: is_out && is_own_cordon,
            holds: self.holds.clone(),
        };
        let annotation =
            (!self.holds.is_empty()).then(|| without_defaults(json!(stored)).to_string());
        json!({
            "metadata": {"resourceVersion": node.resource_version(), "labels": labels, "annotations": {MAINTENANCE: annotation}},
            "spec": spec,
        })
    }

    fn taints(&self, node: &Node) -> Vec<Taint> {
        let mut taints = node.taints().to_vec();
        taints.retain(|it| it.key != MAINTENANCE && *it != soft_taint());
        let has_others_soft_taint = taints
            .iter()
            .any(|it| (&it.key, &it.effect) == (&soft_taint().key, &soft_taint().effect));
        if self.any(|stage| stage <= HoldStage::Claimed) && !has_others_soft_taint {
            taints.push(soft_taint());
        }
        taints.extend(self.any(HoldStage::is_out).then(taint));
        taints
    }

    /// A label has one value. It stays with its request until that lets go, since a script may be acting on it.
    fn drained_for(&self, node: &Node) -> Option<&str> {
        let drained = self
            .holds
            .iter()
            .filter(|(_, hold)| hold.stage().is_drained());
        let shown = node.labels().get(DRAINED).map(String::as_str);
        drained
            .map(|(request, _)| request.as_str())
            .min_by_key(|request| Some(label_value(request)) != shown)
    }
}

/// Somebody may uncordon the Node and cordon it again between two looks. The API server then names them as the field's
/// manager.
fn is_cordoned_by_another(node: &Node) -> bool {
    node.managed_fields().iter().any(|entry| {
        crate::manages_spec(entry, "unschedulable")
            && entry.manager.as_deref() != Some(FIELD_MANAGER)
    })
}

/// People read the annotation in `kubectl describe`, and the API's JSON spells out every unset field.
fn without_defaults(mut value: Value) -> Value {
    if let Value::Object(fields) = &mut value {
        fields.retain(|_, it| ![json!(false), json!(""), json!([])].contains(it));
        fields
            .values_mut()
            .for_each(|it| *it = without_defaults(it.take()));
    }
    value
}
