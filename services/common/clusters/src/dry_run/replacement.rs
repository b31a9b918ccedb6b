//! The pod that a controller would create in the place of one that is evicted.

use serde_json::{Map, Value, json};

const REVISION: &str = "controller-revision-hash";
const POD_INDEX: &str = "apps.kubernetes.io/pod-index";
const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";
/// The labels and annotations that a controller adds to its template's.
const ADDED_BY_CONTROLLERS: [&str; 4] = [
    REVISION,
    POD_INDEX,
    JOB_INDEX,
    "statefulset.kubernetes.io/pod-name",
];
/// The scheduler, admission or a debugger has set these, and a new pod may not bring them along.
const SET_LATER: [&str; 5] = [
    "nodeName",
    "ephemeralContainers",
    "priority",
    "preemptionPolicy",
    "overhead",
];

pub(super) struct Replacement {
    pub pod: Value,
    /// There is no template, so it is a copy of the running pod.
    pub is_copy: bool,
}

/// Null if it has none.
pub(super) fn controller(pod: &Value) -> &Value {
    let mut owners = items(&pod["metadata"]["ownerReferences"]);
    owners
        .find(|it| it["controller"] == true)
        .unwrap_or(&Value::Null)
}

/// `owner` is the pod's controller, or null.
pub(super) fn of(pod: &Value, owner: &Value) -> Replacement {
    let (old, template) = (&pod["metadata"], &owner["spec"]["template"]);
    let is_copy = !template.is_object() || is_behind_partition(pod, owner);
    let source = if is_copy { pod } else { template };
    let is_stateful = controller(pod)["kind"] == "StatefulSet";

    let marks = |field: &str| {
        let mut marks = fields(&source["metadata"][field]);
        let added = ADDED_BY_CONTROLLERS
            .iter()
            .filter_map(|key| Some(((*key).to_owned(), old[field].get(key)?.clone())));
        marks.extend(added);
        marks
    };
    let keeps_name = is_stateful || !old["generateName"].is_string();
    let naming = if keeps_name { "name" } else { "generateName" };
    let metadata = json!({
        naming: old[naming], "namespace": old["namespace"], "ownerReferences": [controller(pod)],
        "labels": marks("labels"), "annotations": marks("annotations"), "finalizers": source["metadata"]["finalizers"],
    });

    let mut spec = fields(&source["spec"]);
    if is_copy {
        spec.retain(|field, _| !SET_LATER.contains(&field.as_str()));
    } else if is_stateful {
        // The new pod takes over the old one's address and claims.
        let is_claimed = |volume: &&Value| {
            items(&owner["spec"]["volumeClaimTemplates"])
                .any(|claim| claim["metadata"]["name"] == volume["name"])
        };
        let claimed = items(&pod["spec"]["volumes"]).filter(is_claimed);
        let others = items(&template["spec"]["volumes"]).filter(|it| !is_claimed(it));
        spec.insert(
            "volumes".to_owned(),
            claimed.chain(others).cloned().collect(),
        );
        spec.extend(
            ["hostname", "subdomain"].map(|field| (field.to_owned(), pod["spec"][field].clone())),
        );
    }
    Replacement {
        pod: json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        is_copy,
    }
}

/// Below its partition, a StatefulSet makes a pod again from an earlier template.
fn is_behind_partition(pod: &Value, owner: &Value) -> bool {
    let partition = owner["spec"]["updateStrategy"]["rollingUpdate"]["partition"].as_u64();
    let name = pod["metadata"]["name"].as_str().unwrap_or_default();
    let ordinal = name
        .rsplit_once('-')
        .and_then(|it| it.1.parse::<u64>().ok());
    let is_outdated = pod["metadata"]["labels"][REVISION] != owner["status"]["updateRevision"];
    is_outdated
        && ordinal
            .zip(partition)
            .is_some_and(|(ordinal, partition)| ordinal < partition)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn fields(object: &Value) -> Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(kind: &str) -> Value {
        json!({
            "metadata": {
                "name": "db-1", "generateName": "db-", "uid": "old", "labels": {"injected": "yes", REVISION: "one"},
                "ownerReferences": [{"kind": "ConfigMap"}, {"kind": kind, "uid": "owner", "controller": true}],
            },
            "spec": {
                "nodeName": "a", "priority": 5, "hostname": "db-1", "containers": ["app", "proxy"],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data-db-1"}}, {"name": "injected"}],
            },
        })
    }

    fn owner(partition: u32) -> Value {
        let spec = json!({"containers": ["app"], "volumes": [{"name": "data"}]});
        json!({
            "spec": {
                "template": {"metadata": {"labels": {"app": "db"}}, "spec": spec},
                "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
                "updateStrategy": {"rollingUpdate": {"partition": partition}},
            },
            "status": {"updateRevision": "two"},
        })
    }

    #[test]
    fn a_stateful_pod_keeps_its_name_and_claims_and_takes_the_rest_from_the_template() {
        let old = pod("StatefulSet");
        let new = of(&old, &owner(1));
        assert!(!new.is_copy);
        let (metadata, spec) = (&new.pod["metadata"], &new.pod["spec"]);
        assert_eq!(
            (&metadata["name"], &spec["hostname"]),
            (&json!("db-1"), &json!("db-1"))
        );
        assert_eq!(metadata["labels"], json!({"app": "db", REVISION: "one"}));
        assert_eq!(metadata["ownerReferences"], json!([controller(&old)]));
        assert_eq!(spec["containers"], json!(["app"]));
        assert_eq!(spec["volumes"], json!([old["spec"]["volumes"][0]]));
        assert!(of(&old, &owner(2)).is_copy);
    }

    #[test]
    fn a_copy_has_neither_the_identity_nor_the_node_of_the_running_pod() {
        let new = of(&pod("Database"), &Value::Null);
        assert!(new.is_copy);
        for gone in [
            "/metadata/name",
            "/metadata/uid",
            "/spec/nodeName",
            "/spec/priority",
        ] {
            assert_eq!(new.pod.pointer(gone), None, "{gone}");
        }
        assert_eq!(new.pod["spec"]["containers"], json!(["app", "proxy"]));
    }
}
