//! What comes after the pods and their volumes: the load balancers' own word, and the DaemonSets that stop last.

use offramp_tests::aws::{Aws, Kind, eks_cluster};
use offramp_tests::install::Offramp;

use crate::support::*;

/// A DaemonSet whose pods ask to be stopped last, and take two seconds to stop. Returns its pod on the only Node.
async fn agent(scene: &Scene, app: &str, spec: Value) -> Value {
    let annotations = json!({marks::STOP_LAST: "true", sim::STOP_MS: "2000"});
    let pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
    scene
        .create_workload("DaemonSet", app, json!({}), pod)
        .await;
    scene.serving(app, 1).await.remove(0)
}

fn evicted(scene: &Scene) -> Vec<String> {
    scene
        .accepted_evictions()
        .into_iter()
        .map(|it| it.name)
        .collect()
}

#[tokio::test]
async fn pods_that_stop_last_go_after_the_volumes_are_waited_for_and_are_not_chased() {
    let scene = Scene::managed("stop-last").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.daemon_sets(1).await;
    let logs = agent(
        &scene,
        "logs",
        json!({"volumes": [{"name": "buffer", "emptyDir": {}}]}),
    )
    .await;
    let stubborn = agent(
        &scene,
        "stubborn",
        json!({"tolerations": [{"operator": "Exists"}]}),
    )
    .await;
    scene
        .database("db", annotated(sim::DETACH_MS, "4000"))
        .await;
    scene.machine("spare").await;
    // Cluster API waits at this hook, so the Node is still there to look at.
    let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/test";
    scene.management.annotate("Machine", "old", hook, "").await;
    scene.remove("old").await;

    scene
        .workload
        .until("Pod", name(&logs), "stops", is_deleting)
        .await;
    assert!(scene.attachments_on(&node).await.is_empty());
    let record = scene
        .record("old", "has its handover", |it| it.handover.is_some())
        .await;
    for pod in [&logs, &stubborn] {
        assert!(!scene.workload.exists("Pod", name(pod)).await);
    }
    assert!(
        record.losses.is_empty() && record.plan.iter().any(|it| it.action == "StopLast"),
        "{record:?}"
    );
    scene.serving("stubborn", 2).await;
    stays(seconds(3), "only the stubborn one comes back", async || {
        scene.pods("logs").await.len() == 1
    })
    .await;
    let mut evicted = evicted(&scene);
    evicted[1..].sort();
    assert_eq!(evicted, ["db-0", name(&logs), name(&stubborn)]);
}

#[tokio::test]
async fn a_drain_by_hand_stops_them_once_and_leaves_nothing_that_an_uncordon_would_not_undo() {
    let scene = Scene::unmanaged("stop-last-by-hand").await;
    let node = scene.machine("old").await;
    let logs = agent(&scene, "logs", json!({})).await;
    agent(&scene, "guarded", json!({})).await;
    scene
        .budget("guarded", "guarded", json!({"minAvailable": 1}))
        .await;
    let drain = format!("drain {node} --ignore-daemonsets");
    let preview = scene
        .on_workload(&format!("{drain} --dry-run"))
        .await
        .exits(0);
    preview.says("last").says("its budget never allows");

    scene
        .on_workload(&format!("{drain} --pod-selector app=logs"))
        .await
        .exits(0);
    assert_eq!(evicted(&scene), [""; 0]);
    scene.on_workload(&drain).await.exits(0);
    assert!(!scene.workload.exists("Pod", name(&logs)).await);
    assert_eq!(evicted(&scene), [name(&logs)]);
    assert!(
        !scene.workload.get("Node", &node).await["spec"]
            .to_string()
            .contains("offramp.dev")
    );
}

/// A managed EKS Cluster with a wait for targets, and a Machine for each name. Their instances are registered with a
/// target group and with a classic load balancer.
async fn balanced(scene: &Scene, aws: &Aws, wait: &str, machines: &[&str]) -> Offramp {
    let (network, instances) = {
        let mut state = aws.state();
        let mut vpc = state.network(CLUSTER, &scene.name, 1);
        let instances = Vec::from_iter(
            machines
                .iter()
                .map(|_| vpc.instance(vpc.network.provider_tags())),
        );
        for kind in [Kind::Balancer, Kind::Classic] {
            let balancer = vpc.load_balancer(kind, vpc.network.service_tags(), None);
            instances
                .iter()
                .for_each(|it| vpc.register(&balancer, it, "healthy"));
        }
        (vpc.network, instances)
    };
    let cluster = json!({"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {marks::WAIT_FOR_TARGETS: wait}}});
    eks_cluster::add_cluster(scene, &network, Value::Null, cluster).await;
    let mut offramp = scene
        .offramp_with(
            json!({"infraTeardown": {"env": [{"name": "AWS_ENDPOINT_URL", "value": aws.url}]}}),
        )
        .await;
    offramp.start(&["infra-teardown"]).await;
    for (machine, id) in machines.iter().zip(instances) {
        let instance = json!({"spec": {"providerID": format!("aws:///eu-west-1a/{id}")}});
        scene.create_machine(machine, json!({}), instance).await;
        scene.running(machine).await;
    }
    offramp
}

fn set_health(aws: &Aws, kind: Kind, health: Option<&'static str>) {
    for holder in aws
        .state()
        .resources
        .values_mut()
        .filter(|it| it.kind == kind)
    {
        holder
            .targets
            .retain_mut(|target| health.map(|it| target.health = it).is_some());
    }
}

async fn until_blockers_say(scene: &Scene, machine: &str, words: &[&str]) {
    scene
        .record(machine, &format!("says {words:?}"), |record| {
            let says = |words: &&str| {
                record
                    .blockers
                    .iter()
                    .any(|it| it.reason == "TargetRegistered" && it.message.contains(words))
            };
            record.blockers.len() == words.len() && words.iter().all(says)
        })
        .await;
}

#[tokio::test]
async fn instances_stay_until_no_load_balancer_has_them_and_share_one_reading() {
    let (scene, aws) = (
        Scene::empty(Lab::shared(), "targets").await,
        Aws::start(1.0, 1).await,
    );
    let machines = ["a", "b", "c", "d"];
    let _offramp = balanced(&scene, &aws, "1h", &machines).await;
    let annotations = json!({"metadata": {"annotations": {marks::STOP_LAST: "true"}}});
    scene
        .create_workload("DaemonSet", "ingress", json!({}), annotations)
        .await;
    scene.serving("ingress", machines.len()).await;
    for machine in machines {
        scene.remove(machine).await;
    }
    for machine in machines {
        until_blockers_say(
            &scene,
            machine,
            &["in the state healthy", "in the state InService"],
        )
        .await;
    }
    let is_labelled = |node: &Value| {
        node["metadata"]["labels"][offramp_kinds::node::EXCLUDE_FROM_LOAD_BALANCERS].is_string()
    };
    scene
        .workload
        .until(
            "Node",
            &scene.node("a"),
            "is to leave the load balancers",
            is_labelled,
        )
        .await;

    let (served, start) = (aws.state().served, std::time::Instant::now());
    set_health(&aws, Kind::TargetGroup, Some("draining"));
    set_health(&aws, Kind::Classic, Some("deregistering"));
    until_blockers_say(&scene, "a", &["TargetGroup", "ClassicLoadBalancer"]).await;
    set_health(&aws, Kind::TargetGroup, Some("unused"));
    until_blockers_say(
        &scene,
        "a",
        &["has the instance as a target, in the state draining"],
    )
    .await;
    // A reading takes five calls, and lasts for six seconds.
    let readings = start.elapsed().as_secs() as usize / 6 + 2;
    assert!(aws.state().served - served <= 5 * readings);
    assert_eq!(
        (
            evicted(&scene).len(),
            scene.management.list("LabMachine", "").await.len()
        ),
        (0, 4)
    );

    set_health(&aws, Kind::Classic, None);
    for machine in machines {
        assert_eq!(
            ending(&scene.finished(machine).await, Step::TargetWait),
            (Some(Outcome::Done), "")
        );
    }
    assert_eq!(evicted(&scene).len(), machines.len());
}

#[tokio::test]
async fn if_aws_cannot_be_asked_the_time_is_waited_out_and_the_record_says_why() {
    let (scene, aws) = (
        Scene::empty(Lab::shared(), "targets-denied").await,
        Aws::start(1.0, 1).await,
    );
    let _offramp = balanced(&scene, &aws, "15s", &["old"]).await;
    aws.state()
        .denied
        .insert("elasticloadbalancing:DescribeTargetHealth".into());
    scene.remove("old").await;
    let record = scene.finished("old").await;
    let step = record.find(Step::TargetWait).unwrap();
    assert_eq!(
        ending(&record, Step::TargetWait),
        (Some(Outcome::TimedOut), "TargetTimeout")
    );
    assert!(
        step.message
            .contains("may not call elasticloadbalancing:DescribeTargetHealth"),
        "{step:?}"
    );
    assert!(
        step.end_time
            .as_ref()
            .unwrap()
            .0
            .duration_since(step.start_time.0)
            .as_secs()
            >= 15
    );
}
