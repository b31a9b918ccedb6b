//! offramp's main job: a deleted Machine is drained within its budgets, its volumes detach, and its Node is deleted.

use offramp_tests::jaeger::Jaeger;

use crate::support::*;

#[tokio::test]
async fn a_machine_leaves_without_ever_exceeding_its_budget() {
    let scene = Scene::managed("main-job").await;
    // Nothing listens at this collector's address.
    let _offramp = scene
        .offramp_with(json!({"otlpEndpoint": format!("http://127.0.0.1:{}", process::free_port())}))
        .await;
    let node = scene.machine("old").await;
    scene.deploy("web", 10, json!({})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene.machine("spare").await;
    let serving = scene.low_water_mark("web", 10).await;

    scene.remove("old").await;
    let record = scene.finished("old").await;

    assert!(
        !scene.management.exists("Machine", "old").await
            && !scene.workload.exists("Node", &node).await
    );
    assert_eq!(serving.lowest(), 9);
    assert_offramp_drained(&scene, &record);
    // Ten pods need ten evictions. A watch that lags, or the end of a call, can add a request. A drain that polled
    // would make several for each pod.
    assert!(
        (10..=13).contains(&scene.evictions().len()),
        "{:?}",
        scene.evictions()
    );
    assert!(
        record
            .steps
            .iter()
            .all(|step| step.outcome == Some(Outcome::Done)),
        "{record:?}"
    );
    assert_eq!((record.node, record.plan.len()), (node, 10));
    scene.event("Drained").await;
}

#[tokio::test]
async fn a_removal_is_one_trace_even_across_an_orchestrator_restart() {
    let scene = Scene::managed("one-trace").await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let mut offramp = scene
        .offramp_with(json!({"otlpEndpoint": jaeger.otlp_endpoint}))
        .await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    let trace = scene.record("old", "exists", |_| true).await.trace_id;
    eventually("the first spans arrive", async || {
        jaeger
            .spans(&trace)
            .await
            .iter()
            .any(|(_, name)| name == "wait for budget one-trace/held")
    })
    .await;

    offramp.process("orchestrator").restart();
    unblock(&scene).await;
    let record = scene.finished("old").await;

    assert_offramp_drained(&scene, &record);
    for expected in [
        ("offramp-orchestrator", "remove Machine"),
        ("offramp-orchestrator", "InstanceDeletion"),
        ("offramp-drain", "offramp.drain.v1.DrainService/StreamDrain"),
        (
            "offramp-node-deletion",
            "offramp.node_deletion.v1.NodeDeletionService/DeleteNode",
        ),
    ] {
        let found = async || {
            jaeger
                .spans(&trace)
                .await
                .iter()
                .any(|(service, name)| (service.as_str(), name.as_str()) == expected)
        };
        eventually(&format!("the trace has {expected:?}"), found).await;
        assert_eq!(
            jaeger
                .query(&format!("/api/traces?service={}", expected.0))
                .await
                .len(),
            1,
            "{expected:?}"
        );
    }
    assert!(offramp.process("drain").log().contains(&trace));
    assert_eq!(
        scene.events("BudgetNeverAllows").await.len(),
        1,
        "a restart repeats no Event"
    );
}

#[tokio::test]
async fn an_orchestrator_that_is_killed_at_every_step_still_finishes() {
    let scene = Scene::managed("killed-often").await;
    let mut offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.database("db", annotated(sim::HOLD, "")).await;
    scene.machine("spare").await;
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, "")
        .await;

    scene.remove("old").await;
    scene
        .record("old", "begins", |record| record.step >= Step::Drain)
        .await;
    offramp.process("orchestrator").restart();
    scene
        .record("old", "waits for volumes", |record| {
            record.step == Step::VolumeWait
        })
        .await;
    offramp.process("orchestrator").restart();
    scene
        .workload
        .annotate(
            "PersistentVolume",
            &scene.node("db"),
            sim::HOLD,
            Value::Null,
        )
        .await;
    cluster_api_reaches(&scene, "old", "WaitingForInfrastructureDeletion").await;
    offramp.process("orchestrator").kill();
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, Value::Null)
        .await;
    scene.management.gone("Machine", "old").await;
    offramp.process("orchestrator").restart();

    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    // The orchestrator was down when Cluster API reported the instance gone. That the Machine has vanished is no proof,
    // since its finalizer could have been stripped.
    assert_eq!(
        ending(&record, Step::InstanceDeletion),
        (Some(Outcome::Skipped), "NoProof")
    );
    assert!(!scene.workload.exists("Node", &node).await);
}

#[tokio::test]
async fn the_instance_is_held_until_its_volume_has_detached() {
    let scene = Scene::managed("volume-wait").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.database("db", annotated(sim::HOLD, "")).await;
    let agent = offramp_tests::api::merged(
        scene.volume("agent", json!({})).await,
        &labelled(capi::DRAIN_LABEL, "skip"),
    );
    scene.pod("agent", &node, agent).await;
    let spare = scene.machine("spare").await;

    scene.remove("old").await;
    let blocker = scene.blocked_by("old", "VolumeAttached").await;
    assert_eq!(
        (blocker.object.name, blocker.owner.unwrap().name),
        (scene.node("db"), "db".into())
    );
    stays(seconds(3), "the instance runs", async || {
        !is_deleting(&scene.management.get("LabMachine", "old").await)
    })
    .await;

    // The volume of a pod that stays is not waited for.
    scene
        .workload
        .annotate(
            "PersistentVolume",
            &scene.node("db"),
            sim::HOLD,
            Value::Null,
        )
        .await;
    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    assert_eq!(record.outcome(Step::VolumeWait), Some(Outcome::Done));
    scene.serving_on("db", &spare).await;
}

#[tokio::test]
async fn the_machines_own_timeouts_end_each_wait_and_what_is_left_is_recorded() {
    let scene = Scene::managed("timeouts").await;
    let _offramp = scene.offramp().await;
    let limits = json!({"spec": {"deletion": {"nodeDrainTimeoutSeconds": 15, "nodeVolumeDetachTimeoutSeconds": 6}}});
    scene.machine_with("old", limits).await;
    scene.database("db", json!({})).await;
    scene.budget("db", "db", json!({"minAvailable": 1})).await;

    scene.remove("old").await;
    let record = scene.finished("old").await;

    assert_eq!(
        ending(&record, Step::Drain),
        (Some(Outcome::TimedOut), "DrainTimeout")
    );
    assert_eq!(
        ending(&record, Step::VolumeWait),
        (Some(Outcome::TimedOut), "VolumeTimeout")
    );
    // The Node was never seen dead, so the volume's attachment is not freed either.
    let attachment = &scene.attachments_on(&scene.node("old")).await[0];
    let left: Vec<_> = record.left.iter().map(|it| it.name.as_str()).collect();
    assert_eq!(left, ["db-0", &scene.node("db"), name(attachment)]);
    assert!(
        scene
            .evictions()
            .iter()
            .all(|it| it.agent == "offramp-drain" && it.code == 429),
        "Cluster API must not start again"
    );
    assert_eq!(scene.event("DrainTimeout").await["type"], "Warning");
}

#[tokio::test]
async fn apps_leave_before_their_storage_agent() {
    let scene = Scene::managed("order").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene
        .pod("app", &node, annotated(sim::STOP_MS, "2000"))
        .await;
    scene.pod("agent", &node, json!({})).await;
    scene.pod("monitor", &node, json!({})).await;
    scene
        .pod(
            "batch",
            &node,
            labelled(capi::DRAIN_LABEL, "wait-completed"),
        )
        .await;
    scene
        .drain_rule(
            "agent-last",
            "agent",
            json!({"behavior": "Drain", "order": 10}),
        )
        .await;
    scene
        .drain_rule("monitor-stays", "monitor", json!({"behavior": "Skip"}))
        .await;

    scene.remove("old").await;
    scene.workload.gone("Pod", "app").await;
    assert_eq!(
        scene
            .blocked_by("old", "WaitingForCompletion")
            .await
            .object
            .name,
        "batch"
    );
    assert!(!is_deleting(&scene.workload.get("Pod", "agent").await));

    // The pod finishes, but its object stays. Cluster API would go on waiting for that object, and offramp must not.
    scene
        .workload
        .annotate("Pod", "batch", sim::FINISHED, "")
        .await;
    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    let mut order: Vec<_> = scene
        .evictions()
        .into_iter()
        .map(|eviction| eviction.name)
        .collect();
    order.dedup();
    assert_eq!(order, ["app", "agent"]);
    assert_eq!(record.left[0].name, "batch");
}

#[tokio::test]
async fn load_balancers_get_their_time_in_a_step_of_their_own() {
    let scene = Scene::managed("balancers").await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::LOAD_BALANCER_WAIT, "1H")
        .await;
    let node = blocked_machine(
        &scene,
        json!({"spec": {"deletion": {"nodeVolumeDetachTimeoutSeconds": 5}}}),
    )
    .await;
    let excluded = async || {
        scene.workload.get("Node", &node).await["metadata"]["labels"]
            [offramp_kinds::node::EXCLUDE_FROM_LOAD_BALANCERS]
            .is_string()
    };

    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    assert!(!excluded().await);
    unblock(&scene).await;
    scene.blocked_by("old", "LoadBalancerWait").await;
    stays(
        seconds(10),
        "the Node is out of the load balancers, and held",
        async || excluded().await && has_annotation(&scene, "old", marks::HOOK).await,
    )
    .await;

    scene
        .management
        .annotate("Cluster", CLUSTER, marks::LOAD_BALANCER_WAIT, "1s")
        .await;
    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    for step in [Step::VolumeWait, Step::LoadBalancerWait] {
        assert_eq!(ending(&record, step), (Some(Outcome::Done), ""), "{step}");
    }
}

#[tokio::test]
async fn an_invalid_setting_is_named_and_holds_nothing() {
    let scene = Scene::managed("bad-setting").await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::LOAD_BALANCER_WAIT, "30")
        .await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;

    scene.remove("old").await;
    assert_offramp_drained(&scene, &scene.finished("old").await);

    let problem = r#"offramp.dev/load-balancer-wait: "30" is not a duration"#;
    let event = scene.event("InvalidConfiguration").await;
    assert!(
        event["message"].as_str().unwrap().contains(problem),
        "{event}"
    );
    scene
        .on_management("why machine/old")
        .await
        .exits(0)
        .says(problem);
}

#[tokio::test]
async fn a_hard_deadline_overrides_a_budget_and_says_so() {
    let scene = Scene::managed("deadline").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    let pod = name(&scene.pods("held").await[0]).to_owned();
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    stays(seconds(3), "the budget holds", async || {
        !is_deleting(&scene.workload.get("Pod", &pod).await)
    })
    .await;

    // The pod has 30 s of grace, but the budget gets half of the deadline.
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::OVERRIDE_PDBS_AFTER, "50s")
        .await;
    let record = scene.finished("old").await;

    let deletion = scene
        .requests()
        .into_iter()
        .find(|request| request.verb == "delete" && request.name == pod)
        .unwrap();
    assert_eq!(deletion.agent, "offramp-drain");
    assert!(
        deletion
            .time
            .duration_since(record.drain.unwrap().start_time.0)
            .as_secs()
            >= 25
    );
    let forced = &record.forced[0];
    assert_eq!(
        (
            &forced.pod.name,
            forced.method.as_str(),
            forced.budgets[0].name.as_str()
        ),
        (&pod, "BudgetOverridden", "held")
    );
    assert_eq!(scene.event("BudgetOverridden").await["type"], "Warning");
}

#[tokio::test]
async fn finished_records_expire_after_a_week() {
    let scene = Scene::managed("expiry").await;
    for (record, days) in [("stale", 8), ("recent", 6)] {
        let infrastructure = offramp_tests::provider_ref("LabMachine", record);
        let spec = json!({
            "namespace": scene.name,
            "cluster": CLUSTER,
            "machine": record,
            "machineUID": record,
            "mode": "manage",
            "infrastructure": infrastructure,
        });
        scene
            .management
            .create("MachineRemoval", record, json!({"spec": spec}))
            .await;
        let status = json!({"status": {"step": "Finished", "completionTime": jiff::Timestamp::now() - seconds(days * 86_400)}});
        scene
            .management
            .try_patch_status("MachineRemoval", record, status)
            .await
            .unwrap();
    }
    let _offramp = scene.offramp().await;
    scene.management.gone("MachineRemoval", "stale").await;
    assert!(scene.management.exists("MachineRemoval", "recent").await);
}

#[tokio::test]
async fn machines_that_leave_together_are_written_to_only_a_few_times_each() {
    let scene = Scene::managed("together").await;
    let _offramp = scene.offramp().await;
    let machines = ["a", "b", "c", "d", "e", "f", "g", "h"];
    futures::future::join_all(machines.map(|machine| scene.machine(machine))).await;
    futures::future::join_all(machines.map(|machine| scene.hooked(machine))).await;

    let since = jiff::Timestamp::now();
    futures::future::join_all(machines.map(|machine| scene.management.delete("Machine", machine)))
        .await;
    futures::future::join_all(machines.map(|machine| scene.finished(machine))).await;

    let mut writes = scene.lab.management.audit("offramp-orchestrator");
    writes.retain(|it| it.namespace == scene.name && it.time >= since && it.is_write());
    writes.retain(|it| ["machines", "machines/status"].contains(&it.resource.as_str()));
    // At most four writes for each Machine: the hook comes off, the exclude annotations go on, and on a slow lab
    // offramp's condition is set and removed.
    assert!(
        (machines.len()..=4 * machines.len()).contains(&writes.len()),
        "{} writes",
        writes.len()
    );
    assert!(writes.iter().all(|write| write.code != 409), "{writes:?}");
}

#[tokio::test]
async fn in_a_burst_only_eight_drains_begin_before_cluster_api_has_seen_the_deletions() {
    let scene = Scene::on(Lab::private(), "burst", labelled(marks::MODE, "manage")).await;
    let _offramp = scene.offramp().await;
    let machines: Vec<_> = (0..9).map(|index| format!("m{index}")).collect();
    for machine in &machines {
        scene.machine(machine).await;
        scene.hooked(machine).await;
    }
    let is_cordoned = async |machine: &str| {
        let node = scene.workload.get("Node", &scene.node(machine)).await;
        node["spec"]["unschedulable"] == true
    };

    let lag = scene.lab.hold_machine_cache();
    for machine in &machines[..8] {
        scene.remove(machine).await;
    }
    for machine in &machines[..8] {
        eventually("the drain begins", async || is_cordoned(machine).await).await;
    }
    scene.remove("m8").await;
    stays(seconds(5), "the ninth waits", async || {
        !is_cordoned("m8").await
    })
    .await;
    drop(lag);
    let record = scene.finished("m8").await;
    assert_eq!(record.outcome(Step::Drain), Some(Outcome::Done));
}

#[tokio::test]
async fn a_patch_that_is_pinned_to_a_uid_leaves_a_namesake_alone() {
    let scene = Scene::empty(Lab::shared(), "uid-pin").await;
    let former = scene.management.create("LabCluster", "m", json!({})).await;
    scene.management.delete("LabCluster", "m").await;
    scene.management.gone("LabCluster", "m").await;
    scene.management.create("LabCluster", "m", json!({})).await;

    let former: capi::Machine =
        serde_json::from_value(json!({"metadata": former["metadata"]})).unwrap();
    let patch = marks::annotation_patch(
        &former,
        vec![(capi::EXCLUDE_DRAIN, Some(String::new()))],
        marks::Pin::Uid,
    );
    let error = scene
        .management
        .api("LabCluster")
        .patch("m", &marks::patch_params(), &patch)
        .await
        .unwrap_err();
    assert!(offramp_kinds::api::is_stale(&error), "{error}");
}
