//! Real Nodes reboot in turn, in a cluster with no Cluster API, and those that run offramp too.

use std::fs;

use offramp_tests::api::{condition, documents};
use offramp_tests::traffic::{Load, deploy_apps};
use offramp_tests::{seconds, within};

use crate::support::*;

const NODES: [&str; 3] = ["worker", "second", "third"];

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn the_manual_s_daemon_set_reboots_each_node_once_and_no_request_fails() {
    let mut site = Site::without_cluster_api().await;
    site.helm("install", "--set drainManagementCluster=true")
        .await;
    for node in &NODES[1..] {
        site.pods.add_node(node, json!([])).await;
    }
    let services = deploy_apps(&site.scene).await;
    site.pods.start_proxy(NODES[0]).await;

    let manual = fs::read_to_string(tools::repository().join("docs/maintenance.md")).unwrap();
    let blocks = manual
        .split("```yaml\n")
        .skip(1)
        .map(|it| it.split_once("```").unwrap().0);
    let [mut request, mut rebooter] =
        <[Value; 2]>::try_from(Vec::from_iter(blocks.flat_map(documents))).unwrap();
    request["spec"] = json!({"nodes": NODES, "until": request["spec"]["until"], "surge": request["spec"]["surge"]});

    // A container cannot reboot one of these Nodes, and they share one disk. So it asks the test to, in a file.
    let state = site.scene.folder.join("state");
    let pod = &mut rebooter["spec"]["template"]["spec"];
    (pod["hostPID"], pod["volumes"][0]["hostPath"]["path"]) = (Value::Null, json!(state));
    let container = &mut pod["containers"][0];
    let script = container["args"][0]
        .as_str()
        .unwrap()
        .replace("/state/", "/state/$NODE-");
    let (before, reboot) = script.split_once("nsenter").unwrap();
    let script = format!(
        "{before}echo $NODE >>/state/asked\n{}",
        reboot.split_once('\n').unwrap().1
    );
    let applets = "touch() { busybox touch $1; }; sync() { :; }; sleep() { busybox sleep $1; }";
    *container = json!({
        "name": "reboot", "image": LAB_IMAGE, "imagePullPolicy": "Never", "securityContext": {"runAsUser": 0},
        "command": ["busybox", "sh", "-ec", format!("{applets}\n{script}")], "volumeMounts": container["volumeMounts"],
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    });
    site.home.apply(&rebooter).await;
    let asked = || {
        Vec::from_iter(
            fs::read_to_string(state.join("asked"))
                .unwrap_or_default()
                .lines()
                .map(str::to_owned),
        )
    };

    let load = Load::start(&services).await;
    site.home.apply(&request).await;
    for turn in 0..NODES.len() {
        let node = within(seconds(400), "a Node asks for its reboot", async || {
            asked().get(turn).cloned()
        })
        .await;
        let left = site
            .scene
            .management
            .within("")
            .list("Pod", "pod-template-hash")
            .await;
        assert!(
            left.iter().all(|pod| pod["spec"]["nodeName"] != node),
            "{node} still has pods"
        );
        site.pods.reboot(&node).await;
    }
    let is_complete = |it: &Value| condition(it, "Complete")["status"] == "True";
    let finished = site
        .home
        .until(
            "NodeMaintenance",
            name(&request),
            "is complete",
            is_complete,
        )
        .await;
    let losses = load.stop().await;

    assert_eq!(
        (asked(), &finished["status"]["done"]),
        (
            ["second", "third", "worker"].map(str::to_owned).to_vec(),
            &json!(3)
        )
    );
    assert!(
        losses.new.sent > 1000 && losses.new.failed == 0,
        "{losses:?}"
    );

    site.home
        .create(
            "NodeMaintenance",
            "left-out",
            json!({"spec": {"nodes": ["second"]}}),
        )
        .await;
    let is_drained = |it: &Value| condition(it, "Drained")["status"] == "True";
    site.home
        .until("NodeMaintenance", "left-out", "is drained", is_drained)
        .await;
    site.shell(&format!("helm uninstall offramp -n {HOME}"))
        .await
        .exits(0);
    let marks = "jsonpath={..spec.taints}{..unschedulable}{..finalizers}";
    let left = site
        .shell(&format!("kubectl get nodes,nodemaintenances -A -o {marks}"))
        .await;
    assert_eq!(left.exits(0).stdout, "");
}
