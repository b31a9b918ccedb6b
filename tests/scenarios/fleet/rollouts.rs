//! A real MachineDeployment's rollout or scale-down: steering, the brake, the pool's own pace, and draining ahead.

use offramp_kinds::marks::ahead::{DRAIN_AHEAD, MARK};
use offramp_kinds::marks::maintenance::{DRAINED, MAINTENANCE};
use offramp_kinds::records::MachineRemoval;
use offramp_tests::api::{items, merged};
use offramp_tests::install::Offramp;

use super::*;

/// The MachineDeployment `md`, each of whose Machines has a pod of its own name.
async fn busy_pool(scene: &Scene, replicas: usize, changes: Value) -> Vec<String> {
    scene
        .create_pool("MachineDeployment", "md", replicas as u32, changes)
        .await;
    let machines = scene.pool_machines("md", replicas).await;
    let fill = async |machine: &String| {
        scene.hooked(machine).await;
        let there = json!({"spec": {"nodeName": scene.node(machine)}});
        // A ReplicaSet keeps its pods when its template changes. Their successors may go anywhere.
        scene
            .create_workload("ReplicaSet", machine, json!({"replicas": 1}), there)
            .await;
        scene.serving(machine, 1).await;
        let anywhere = json!({"spec": {"template": {"spec": {"nodeName": null}}}});
        scene.workload.patch("ReplicaSet", machine, anywhere).await;
    };
    futures::future::join_all(machines.iter().map(fill)).await;
    machines
}

async fn change_pool(scene: &Scene, spec: Value) {
    scene
        .management
        .patch("MachineDeployment", "md", json!({"spec": spec}))
        .await;
}

async fn use_template(scene: &Scene, template: &str) {
    change_pool(
        scene,
        json!({"template": {"spec": {"infrastructureRef": {"name": template}}}}),
    )
    .await;
}

/// Lets one of the new instances finish its boot.
async fn boot_one(scene: &Scene) {
    let is_booting = |it: &Value| it["metadata"]["annotations"][sim::PROVISIONING].is_string();
    let instance = eventually("an instance is booting", async || {
        scene
            .management
            .list("LabMachine", "")
            .await
            .into_iter()
            .find(is_booting)
    })
    .await;
    scene
        .management
        .annotate(
            "LabMachine",
            name(&instance),
            sim::PROVISIONING,
            Value::Null,
        )
        .await;
    scene
        .management
        .until("Machine", name(&instance), "is available", |it| {
            condition(it, "Available")["status"] == "True"
        })
        .await;
}

/// A rollout of three Machines in which two new ones are available. Cluster API has deleted the first old one, and
/// deletes no other while that one's instance does not end. `pool` is laid over the MachineDeployment.
async fn stalled_rollout(name: &str, pool: Value) -> (Scene, Offramp, Vec<String>) {
    let scene = Scene::managed(name).await;
    annotate_cluster(&scene, DRAIN_AHEAD, "true").await;
    let offramp = scene.offramp().await;
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "100%"}});
    let old = busy_pool(
        &scene,
        3,
        merged(json!({"spec": {"rollout": {"strategy": strategy}}}), &pool),
    )
    .await;
    scene
        .management
        .annotate("LabMachine", &old[0], sim::HOLD, "")
        .await;
    let slow = json!({"spec": {"template": merged(json!({"spec": {}}), &annotated(sim::PROVISIONING, ""))}});
    scene
        .management
        .create("LabMachineTemplate", "next", slow)
        .await;
    use_template(&scene, "next").await;
    boot_one(&scene).await;
    scene
        .management
        .until("LabMachine", &old[0], "is terminating", is_deleting)
        .await;
    boot_one(&scene).await;
    (scene, offramp, old)
}

async fn drained_ahead(scene: &Scene, machine: &str) {
    scene
        .record(machine, "is drained ahead", |it| {
            it.state == Some(State::DrainedAhead)
        })
        .await;
    let object = scene.management.get("Machine", machine).await;
    assert!(!is_deleting(&object));
    assert_eq!(
        object["metadata"]["annotations"][capi::DELETE_MACHINE],
        MARK
    );
    let node = scene.workload.get("Node", &scene.node(machine)).await;
    assert_eq!(node["spec"]["unschedulable"], true, "{node}");
}

/// Neither the Machine nor its Node has a mark of a drain.
async fn is_untouched(scene: &Scene, machine: &str) -> bool {
    let object = scene.management.get("Machine", machine).await;
    let node = scene.workload.get("Node", &scene.node(machine)).await;
    let annotations = &object["metadata"]["annotations"];
    [capi::DELETE_MACHINE, marks::maintenance::SKIP_REMEDIATION]
        .iter()
        .all(|it| annotations[it].is_null())
        && condition(&object, marks::CONDITION).is_null()
        && node["spec"]["unschedulable"].is_null()
        && node["metadata"]["annotations"][MAINTENANCE].is_null()
        && !node["spec"]["taints"].to_string().contains("offramp.dev/")
}

#[tokio::test]
async fn a_covered_machine_is_drained_ahead_and_goes_next_and_why_ends_with_the_rollout() {
    let (scene, mut offramp, old) = stalled_rollout("ahead", json!({})).await;
    let waiting = tokio::spawn(process::run(
        scene.cli("management", "why machinedeployment/md --wait"),
    ));
    drained_ahead(&scene, &old[1]).await;
    let labels =
        scene.workload.get("Node", &scene.node(&old[1])).await["metadata"]["labels"].clone();
    assert!(
        labels[DRAINED].is_null()
            && labels[offramp_kinds::node::EXCLUDE_FROM_LOAD_BALANCERS].is_null(),
        "{labels}"
    );
    let shown = scene
        .on_management("why machinedeployment/md -o json")
        .await
        .exits(0)
        .json();
    assert_eq!(
        (&shown["drained"], &shown["toCome"]),
        (&json!([old[1]]), &json!([old[2]]))
    );

    offramp
        .process("orchestrator")
        .signal(process::Signal::TERM);
    offramp.process("orchestrator").exited().await;
    offramp.process("orchestrator").restart();
    stays(
        seconds(5),
        "the Machine that nothing covers is in service",
        async || is_untouched(&scene, &old[2]).await,
    )
    .await;
    scene
        .management
        .annotate("LabMachine", &old[0], sim::HOLD, Value::Null)
        .await;
    let record = scene.finished(&old[1]).await;
    assert_eq!(
        [Step::DrainAhead, Step::Drain].map(|it| record.outcome(it)),
        [Some(Outcome::Done); 2]
    );
    assert!(
        record
            .plan
            .iter()
            .any(|it| it.pod.name.starts_with(&old[1])),
        "{record:?}"
    );
    assert!(!waiting.is_finished());

    boot_one(&scene).await;
    waiting
        .await
        .unwrap()
        .exits(0)
        .says("up to date and available");
    assert!(!scene.management.exists("Machine", &old[2]).await);
    assert_eq!(scene.accepted_evictions().len(), 3, "each pod moves once");
}

#[tokio::test]
async fn a_pause_a_hold_and_the_old_template_each_give_the_node_back() {
    let (scene, _offramp, old) = stalled_rollout("ahead-back", json!({})).await;
    let given_back = async |why: &str| {
        let record = scene.finished(&old[1]).await;
        assert_eq!(
            ending(&record, Step::DrainAhead),
            (Some(Outcome::Skipped), "TakenBack")
        );
        assert!(record.steps[0].message.contains(why), "{record:?}");
        assert!(is_untouched(&scene, &old[1]).await);
        scene.hooked(&old[1]).await;
    };
    for (kind, object) in [("MachineDeployment", "md"), ("Cluster", CLUSTER)] {
        drained_ahead(&scene, &old[1]).await;
        scene
            .management
            .patch(kind, object, json!({"spec": {"paused": true}}))
            .await;
        given_back("paused").await;
        if kind == "MachineDeployment" {
            scene
                .on_management("why machinedeployment/md --wait")
                .await
                .exits(3)
                .says("Resume it");
        }
        scene
            .management
            .patch(kind, object, json!({"spec": {"paused": false}}))
            .await;
    }
    drained_ahead(&scene, &old[1]).await;
    scene
        .on_management(&format!("hold machine/{}", old[1]))
        .await
        .exits(0);
    given_back("held").await;

    drained_ahead(&scene, &old[2]).await;
    use_template(&scene, "md").await;
    scene.finished(&old[2]).await;
    assert!(is_untouched(&scene, &old[2]).await);
    // The record that was taken back starts over.
    scene.remove(&old[2]).await;
    scene
        .record(&old[2], "is drained", |it| {
            it.is_finished() && it.outcome(Step::Drain) == Some(Outcome::Done)
        })
        .await;
}

#[tokio::test]
async fn a_cordoned_node_covers_nothing_and_restore_leaves_a_drained_one_out() {
    let (scene, _offramp, old) = stalled_rollout("ahead-cordoned", json!({})).await;
    drained_ahead(&scene, &old[1]).await;
    scene
        .on_workload(&format!("restore {}", scene.node(&old[1])))
        .await
        .exits(3)
        .says("pause the rollout");
    drained_ahead(&scene, &old[1]).await;
    scene
        .on_management(&format!("why machine/{}", old[1]))
        .await
        .says("not deleted yet");

    let cordon = async |is_cordoned: bool| {
        scene
            .workload
            .patch(
                "Node",
                &scene.node(&old[2]),
                json!({"spec": {"unschedulable": is_cordoned}}),
            )
            .await;
    };
    scene
        .management
        .annotate("MachineDeployment", "md", DRAIN_AHEAD, "false")
        .await;
    scene.finished(&old[1]).await;
    cordon(true).await;
    scene
        .management
        .annotate("MachineDeployment", "md", DRAIN_AHEAD, "true")
        .await;
    let waiting = scene.blocked_by(&old[1], "Queued").await;
    assert!(
        waiting.message.ends_with(&scene.node(&old[2])),
        "{waiting:?}"
    );
    assert!(!is_cordoned(&scene, &scene.node(&old[1])).await);
    cordon(false).await;
    drained_ahead(&scene, &old[1]).await;
}

#[tokio::test]
async fn a_template_that_does_not_exist_drains_nothing_and_is_named() {
    let scene = Scene::managed("ahead-typo").await;
    annotate_cluster(&scene, DRAIN_AHEAD, "true").await;
    let _offramp = scene.offramp().await;
    let strategy =
        json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    let old = busy_pool(
        &scene,
        2,
        json!({"spec": {"rollout": {"strategy": strategy}}}),
    )
    .await;
    use_template(&scene, "misspelt").await;
    scene
        .management
        .until("Machine", &old[0], "is outdated", |it| {
            condition(it, "UpToDate")["status"] == "False"
        })
        .await;
    stays(seconds(5), "nothing is marked", async || {
        is_untouched(&scene, &old[0]).await
    })
    .await;
    scene
        .on_management("why machinedeployment/md")
        .await
        .says("LabMachineTemplate");
}

#[tokio::test]
async fn release_gives_a_node_back_with_no_orchestrator() {
    let (scene, mut offramp, old) = stalled_rollout("ahead-released", json!({})).await;
    drained_ahead(&scene, &old[1]).await;
    offramp.process("orchestrator").kill();
    scene.on_management("release --cluster prod").await.exits(0);
    assert!(is_untouched(&scene, &old[1]).await);
}

#[tokio::test]
async fn an_autoscalers_pool_is_not_drained_ahead_and_check_says_so() {
    let maximum = capi::AUTOSCALER_MINIMUM.replace("min-size", "max-size");
    let pool = json!({"metadata": {"annotations": {capi::AUTOSCALER_MINIMUM: "1", maximum: "9"}}});
    let (scene, _offramp, old) = stalled_rollout("ahead-autoscaled", pool).await;
    stays(seconds(6), "nothing is marked", async || {
        is_untouched(&scene, &old[1]).await
    })
    .await;
    scene
        .on_management("check machinedeployment/md")
        .await
        .says("an autoscaler owns the pool");
}

#[tokio::test]
async fn check_estimates_from_the_present_boots_and_offers_a_higher_surge() {
    let scene = Scene::unmanaged("estimate").await;
    let slow = json!({"spec": {"template": annotated(sim::BOOT_MS, "8000")}});
    scene.create_pool("MachineDeployment", "md", 4, slow).await;
    scene
        .on_management("why machinedeployment/md --wait")
        .await
        .exits(0);
    let estimate = scene
        .on_management("check machinedeployment/md -o json")
        .await
        .exits(0)
        .json()["clusters"][0]["estimate"]
        .clone();
    let boot = estimate["bootSeconds"].as_u64().unwrap();
    assert!(
        boot >= 7 && estimate["seconds"].as_u64() >= Some(4 * (boot + 30)),
        "{estimate}"
    );
    assert_eq!(
        items(&estimate["higherSurges"]).last().unwrap()["moreInstances"],
        3
    );
    scene
        .on_management("check machinedeployment/md")
        .await
        .says("with maxSurge 100%")
        .says("more Nodes at once");
}

#[tokio::test]
async fn a_pools_own_pace_holds_only_its_machines_and_their_pods_move_once() {
    let scene = Scene::managed("pool-pace").await;
    annotate_cluster(&scene, MAX_CONCURRENT_DRAINS, "2").await;
    let _offramp = scene.offramp().await;
    let pace = json!({"metadata": {"annotations": {MAX_CONCURRENT_DRAINS: "1", DRAIN_WINDOW: closed_window()}}});
    let machines = busy_pool(&scene, 3, pace).await;
    busy_machine(&scene, "other").await;
    let spare = scene.machine("spare").await;
    // The scheduler prefers the emptier Nodes, which are those that are to go.
    scene.pod("ballast", &spare, requesting_cores(6)).await;

    change_pool(&scene, json!({"replicas": 0})).await;
    for machine in &machines {
        let closed = scene.blocked_by(machine, "WindowClosed").await;
        assert!(closed.message.contains("MachineDeployment"), "{closed:?}");
    }
    scene.remove("other").await;
    scene.finished("other").await;
    scene
        .on_management("release --all -n pool-pace")
        .await
        .exits(3)
        .says("is under a limit or a window");

    scene
        .budget("first", &machines[0], json!({"minAvailable": 1}))
        .await;
    scene
        .budget("second", &machines[1], json!({"minAvailable": 1}))
        .await;
    scene
        .budget("third", &machines[2], json!({"minAvailable": 1}))
        .await;
    scene
        .management
        .annotate("MachineDeployment", "md", DRAIN_WINDOW, Value::Null)
        .await;
    let is_for_pool = |it: &MachineRemoval| {
        json!(it.status)
            .to_string()
            .contains("the MachineDeployment allows 1 drain")
    };
    eventually("the pool's limit holds the others", async || {
        scene.records().await.iter().any(is_for_pool)
    })
    .await;
    for budget in ["first", "second", "third"] {
        scene.workload.delete("PodDisruptionBudget", budget).await;
    }
    scene
        .on_management("why machinedeployment/md --wait")
        .await
        .exits(0);
    assert_eq!(scene.accepted_evictions().len(), 4, "each pod moves once");
}

#[tokio::test]
async fn a_kept_instance_loses_the_soft_taint_of_the_queue() {
    let scene = Scene::managed("steered-kept").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let _offramp = scene.offramp().await;
    let node = busy_machine(&scene, "kept").await;
    scene.remove("kept").await;
    let soft = json!({"key": "offramp.dev/leaving", "effect": "PreferNoSchedule", "value": marks::maintenance::OWN_VALUE});
    scene
        .workload
        .until("Node", &node, "is steered", |it| {
            it["spec"]["taints"] == json!([soft])
        })
        .await;
    scene.keep_instance("kept", true).await;
    scene.finished("kept").await;
    assert_eq!(
        scene.workload.get("Node", &node).await["spec"]["taints"],
        Value::Null
    );
}

#[tokio::test]
async fn pods_that_never_start_stop_the_queue_until_a_person_acts() {
    let scene = one_at_a_time("brake").await;
    let mut offramp = scene.offramp().await;
    let machines = busy_pool(&scene, 2, json!({})).await;
    scene.machine("spare").await;
    for app in &machines {
        let bad_image = json!({"spec": {"template": annotated(sim::CRASHING, "")}});
        scene.workload.patch("ReplicaSet", app, bad_image).await;
    }
    change_pool(&scene, json!({"replicas": 0})).await;
    let is_settling = |it: &MachineRemoval| {
        it.status
            .as_ref()
            .is_some_and(|it| it.state == Some(State::Settling))
    };
    let first = eventually("one has gone", async || {
        scene.records().await.into_iter().find(is_settling)
    })
    .await;
    let second = machines
        .iter()
        .find(|it| **it != first.spec.machine)
        .unwrap();

    // The next leader finds that the wait began an hour ago.
    offramp
        .process("orchestrator")
        .signal(process::Signal::TERM);
    offramp.process("orchestrator").exited().await;
    let long_ago = format!("{:.6}", jiff::Timestamp::now() - seconds(3600));
    let aged = json!({"status": {"settlingSince": long_ago}});
    scene
        .management
        .try_patch_status("MachineRemoval", &first.spec.machine_uid, aged)
        .await
        .unwrap();
    offramp.process("orchestrator").restart();

    let names_workload =
        |it: &RemovalStatus| it.needs_person() && it.blockers[0].remedy.contains("describe");
    let queued = scene.record(second, "needs a person", names_workload).await;
    scene
        .on_management("why machinedeployment/md --wait")
        .await
        .exits(3)
        .says("MovedPodsNotReady");
    assert!(!is_cordoned(&scene, &scene.node(second)).await);
    run_as_printed(
        &scene,
        "management",
        commands(&queued.blockers[0].remedy)[1],
    )
    .await;
    scene.management.gone("Machine", second).await;
}

/// Cluster API's own reconciler makes a Machine for each instance that the provider's pool lists.
#[tokio::test]
async fn a_machine_pools_machine_is_drained_only_if_it_is_deleted_before_its_instance() {
    let scene = Scene::managed("machine-pool").await;
    let _offramp = scene.offramp().await;
    let labels =
        json!({"cluster.x-k8s.io/cluster-name": CLUSTER, "cluster.x-k8s.io/pool-name": "mp"});
    let instances = ["machine-first", "instance-first"];
    for instance in instances {
        scene
            .management
            .create(
                "LabMachine",
                instance,
                json!({"metadata": {"labels": labels}}),
            )
            .await;
    }
    let provided = json!({
        "spec": {"providerIDList": instances.map(|it| format!("lab://{}", scene.node(it)))},
        "status": {"infrastructureMachineKind": "LabMachine", "replicas": 2, "initialization": {"provisioned": true}},
    });
    scene
        .management
        .create("LabMachinePool", "mp", provided)
        .await;
    let template = json!({"spec": {
        "clusterName": CLUSTER, "bootstrap": {"dataSecretName": "none"},
        "infrastructureRef": offramp_tests::provider_ref("LabMachinePool", "mp"),
    }});
    let pool = json!({"metadata": {"labels": labels}, "spec": {"clusterName": CLUSTER, "replicas": 2, "template": template}});
    scene.management.create("MachinePool", "mp", pool).await;
    for instance in instances {
        let node = scene.running(instance).await;
        scene.hooked(instance).await;
        scene.pod(instance, &node, json!({})).await;
    }

    scene
        .on_management("why machinepool/mp")
        .await
        .exits(0)
        .says("MachinePool mp, of Cluster machine-pool/prod, has 2 Machines");
    scene
        .on_management("check mp mp")
        .await
        .says("BarePod: Pod machine-pool/machine-first");

    scene.remove("machine-first").await;
    assert_offramp_drained(&scene, &scene.finished("machine-first").await);

    scene
        .management
        .delete("LabMachine", "instance-first")
        .await;
    scene.management.gone("LabMachine", "instance-first").await;
    scene.remove("instance-first").await;
    let record = scene
        .record("instance-first", "skips its drain", |it| {
            it.outcome(Step::Drain).is_some()
        })
        .await;
    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::Skipped), "InfrastructureGone")
    );
}
