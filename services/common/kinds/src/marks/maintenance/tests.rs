use HoldStage::*;

use super::*;

fn patched(node: &Value, request: &str, stage: HoldStage, is_leaving: bool) -> Value {
    let typed: Node = serde_json::from_value(node.clone()).unwrap();
    let mut marks = Marks::of(&typed).unwrap();
    marks.set(
        request,
        Hold {
            stage: stage.into(),
            ..Hold::default()
        },
    );
    let mut node = node.clone();
    json_patch::merge(&mut node, &marks.patch(&typed, is_leaving));
    node
}

fn through(node: Value, steps: &[(&str, HoldStage)]) -> Value {
    steps.iter().fold(node, |node, (request, stage)| {
        patched(&node, request, *stage, false)
    })
}

#[test]
fn a_node_ends_as_it_began_whatever_others_had_put_on_it() {
    let theirs = json!({"key": "offramp.dev/leaving", "effect": "PreferNoSchedule"});
    for (name, labels, spec) in [
        ("plain", json!({}), json!({"taints": []})),
        (
            "cordoned",
            json!({}),
            json!({"taints": [], "unschedulable": true}),
        ),
        (
            "labelled and tainted",
            json!({EXCLUDE_FROM_LOAD_BALANCERS: ""}),
            json!({"taints": [theirs]}),
        ),
    ] {
        let node = json!({"metadata": {"labels": labels, "annotations": {}}, "spec": spec});
        let out = through(
            node.clone(),
            &[("a", Waiting), ("a", Draining), ("a", Drained)],
        );
        assert_eq!(out["spec"]["unschedulable"], true, "{name}");
        assert!(
            out["metadata"]["labels"][EXCLUDE_FROM_LOAD_BALANCERS].is_string(),
            "{name}"
        );
        assert_eq!(
            through(out, &[("a", Settling), ("a", Unspecified)]),
            node,
            "{name}"
        );
    }
}

#[test]
fn the_last_release_restores_a_node_and_the_label_passes_on() {
    let both = through(json!({}), &[("ops/z", Drained), ("a", Drained)]);
    assert_eq!(both["metadata"]["labels"][DRAINED], "z");
    let one = through(both, &[("ops/z", Done)]);
    assert_eq!(
        (
            &one["metadata"]["labels"][DRAINED],
            &one["spec"]["unschedulable"]
        ),
        (&json!("a"), &json!(true))
    );
    assert_eq!(through(one, &[("a", Done)])["spec"], json!({"taints": []}));
}

#[test]
fn a_cordon_stays_if_another_has_renewed_it_or_the_node_is_leaving() {
    let mut out = through(json!({}), &[("a", Drained)]);
    assert_eq!(
        patched(&out, "a", Done, true)["spec"],
        json!({"taints": [], "unschedulable": true})
    );
    for (manager, expected) in [("kubectl", json!(true)), (FIELD_MANAGER, Value::Null)] {
        out["metadata"]["managedFields"] =
            json!([{"manager": manager, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}]);
        assert_eq!(
            patched(&out, "a", Done, false)["spec"]["unschedulable"],
            expected
        );
    }
}

#[test]
fn a_request_s_name_fits_a_label() {
    for name in ["", "A", "a b", "a/b/c", "/a", &"a".repeat(64)] {
        assert!(check_request_name(name).is_err(), "{name}");
    }
    assert!(check_request_name(&format!("ops/{}", "a".repeat(63))).is_ok());
}
