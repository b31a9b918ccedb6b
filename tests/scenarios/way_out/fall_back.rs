//! While no orchestrator leads, the chart's CronJob hands deleted Machines to Cluster API, and lifts no restriction.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use rustix::process::Signal;

use super::*;

fn last_renewed(seconds_ago: u64) -> Value {
    let time = MicroTime(Timestamp::now() - seconds(seconds_ago));
    json!({"spec": {"holderIdentity": "dead", "leaseDurationSeconds": 1, "renewTime": time}})
}

async fn delete_all(scene: &Scene, machines: &[&str]) {
    for machine in machines {
        scene.management.delete("Machine", machine).await;
    }
}

async fn change_conditions(scene: &Scene, machine: &str, change: impl Fn(&mut Vec<Value>)) {
    eventually("the conditions are stored", async || {
        let now = scene.management.get("Machine", machine).await;
        let mut conditions = now["status"]["conditions"].as_array().unwrap().clone();
        change(&mut conditions);
        let version = &now["metadata"]["resourceVersion"];
        let patch =
            json!({"metadata": {"resourceVersion": version}, "status": {"conditions": conditions}});
        scene
            .management
            .try_patch_status("Machine", machine, patch)
            .await
            .is_ok()
    })
    .await;
}

#[tokio::test]
async fn with_no_leader_cluster_api_finishes_a_removal_and_a_leader_that_returns_ends_its_record() {
    let scene = Scene::managed("leaderless").await;
    let mut offramp = scene
        .offramp_with(orchestrator(json!({"extraArgs": ["--lease-duration=6s"]})))
        .await;
    blocked_machine(&scene, json!({})).await;
    // A drain that has begun needs no turn.
    scene
        .management
        .annotate("Cluster", CLUSTER, pace::MAX_CONCURRENT_DRAINS, "1")
        .await;
    scene.remove("old").await;
    scene
        .record("old", "has begun", |record| record.drain.is_some())
        .await;
    scene.hooked("spare").await;

    // As if this computer's clock were far ahead: only the renewals show that the leader lives.
    scene
        .on_management("fall-back --after 0s")
        .await
        .exits(0)
        .says("nothing was changed");
    // A leader that stops in good order leaves a Lease with no time in it.
    offramp.process("orchestrator").signal(Signal::TERM);
    offramp.process("orchestrator").exited().await;
    offramp
        .run_cron_job("fall-back")
        .await
        .exits(0)
        .says("nothing was changed");
    scene
        .management
        .patch("Lease", marks::LEASE, last_renewed(540))
        .await;
    offramp
        .run_cron_job("fall-back")
        .await
        .exits(0)
        .says("nothing was changed");
    assert!(has_annotation(&scene, "old", marks::HOOK).await);

    scene
        .management
        .patch("Lease", marks::LEASE, last_renewed(601))
        .await;
    offramp
        .run_cron_job("fall-back")
        .await
        .exits(0)
        .says("1 Machine handed to Cluster API");
    cluster_api_reaches(&scene, "old", "DrainingNode").await;
    assert!(
        condition(
            &scene.management.get("Machine", "old").await,
            marks::CONDITION
        )
        .is_null()
    );
    assert!(
        has_annotation(&scene, "spare", marks::HOOK).await && !is_released(&scene, CLUSTER).await
    );

    offramp.process("orchestrator").restart();
    let has_let_go =
        |record: &RemovalStatus| ending(record, Step::Drain) == (Some(Outcome::Skipped), "NotHeld");
    scene
        .record("old", "leaves the drain to Cluster API", has_let_go)
        .await;
    assert!(!has_annotation(&scene, "old", marks::HOOK).await);
    unblock(&scene).await;
    scene
        .management
        .annotate("Machine", "old", "lab/nudge", "")
        .await;
    scene.finished("old").await;
    let evictions = scene.accepted_evictions();
    assert!(
        !evictions.is_empty() && evictions.iter().all(|it| it.agent == "capi-host"),
        "{evictions:?}"
    );
}

#[tokio::test]
async fn an_orchestrator_in_a_crash_loop_is_no_leader() {
    let scene = Scene::managed("crash-loop").await;
    let mut offramp = scene
        .offramp_with(orchestrator(json!({"extraArgs": ["--lease-duration=6s"]})))
        .await;
    let management = &scene.management;
    let mark = |lease: &Value| lease["metadata"]["annotations"][marks::UNSTEADY_SINCE].clone();
    let is_marked = |lease: &Value| mark(lease).is_string();
    management
        .until("Lease", marks::LEASE, "has a new leader", is_marked)
        .await;
    let long_ago = (Timestamp::now() - seconds(601)).to_string();
    management
        .annotate("Lease", marks::LEASE, marks::UNSTEADY_SINCE, long_ago)
        .await;

    // The next one leads for long enough to put a hook on, and so has just renewed the Lease when it dies.
    offramp.process("orchestrator").restart();
    scene.machine("old").await;
    scene.hooked("old").await;
    offramp.process("orchestrator").kill();
    management.delete("Machine", "old").await;
    let output = offramp.run_cron_job("fall-back").await;
    output.exits(0).says("1 Machine handed to Cluster API");

    offramp.process("orchestrator").restart();
    management
        .until("Lease", marks::LEASE, "has a steady leader", |it| {
            !is_marked(it)
        })
        .await;
}

#[tokio::test]
async fn a_fall_back_lifts_no_restriction_and_keeps_to_its_shard() {
    let scene = Scene::managed("restricted-fall-back").await;
    add_cluster(
        &scene,
        "limited",
        annotated(pace::MAX_CONCURRENT_DRAINS, "1"),
    )
    .await;
    add_cluster(
        &scene,
        "typo",
        annotated(pace::DRAIN_WINDOW, "Mon Europe/Berln"),
    )
    .await;
    add_cluster(
        &scene,
        "ending",
        annotated(pace::MAX_CONCURRENT_DRAINS, "1"),
    )
    .await;
    add_cluster(&scene, "other", labelled("shard", "other")).await;
    let elsewhere = Scene::managed("beyond-fall-back").await;
    let offramp = scene
        .install(json!({"clusterSelector": "shard notin (other)"}))
        .await;
    let staying = [
        ("held", CLUSTER),
        ("paused", CLUSTER),
        ("mismatched", CLUSTER),
        ("queued", "limited"),
        ("misspelt", "typo"),
        ("foreign", "other"),
    ];
    let going = [
        ("plain", CLUSTER),
        ("remediated", "limited"),
        ("nodeless", "limited"),
        ("reclaimed", "limited"),
        ("last", "ending"),
    ];
    let all = [&staying[..], &going[..]].concat();
    futures::future::join_all(
        all.iter()
            .map(|(machine, cluster)| hooked_machine(&scene, machine, cluster)),
    )
    .await;
    hooked_machine(&elsewhere, "old", CLUSTER).await;

    let management = &scene.management;
    management
        .annotate("Machine", "held", pace::HOLD, "true")
        .await;
    management
        .annotate("Machine", "last", pace::HOLD, "true")
        .await;
    management
        .annotate("Machine", "paused", capi::PAUSED, "")
        .await;
    let unhealthy = json!({
        "type": "OwnerRemediated", "status": "False", "reason": "Waiting", "message": "",
        "lastTransitionTime": Timestamp::UNIX_EPOCH,
    });
    change_conditions(&scene, "remediated", |conditions| {
        conditions.push(unhealthy.clone())
    })
    .await;
    let interrupted = json!({"spec": {"taints": [{"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}]}});
    scene
        .workload
        .patch("Node", &scene.node("reclaimed"), interrupted)
        .await;
    for machine in ["nodeless", "mismatched"] {
        scene.workload.delete("Node", &scene.node(machine)).await;
    }
    let namesake = sim::node(&scene.name, &scene.node("mismatched"), "lab://another", "a");
    scene
        .workload
        .create("Node", &scene.node("mismatched"), namesake)
        .await;
    delete_all(
        &scene,
        &all.iter().map(|(machine, _)| *machine).collect::<Vec<_>>(),
    )
    .await;
    delete_all(&elsewhere, &["old"]).await;
    // Its finalizer keeps the Cluster, and the other hook keeps its Machine to be looked at.
    management
        .annotate(
            "Machine",
            "last",
            &format!("{}/other", capi::PRE_TERMINATE_HOOKS),
            "",
        )
        .await;
    management.delete("Cluster", "ending").await;

    offramp
        .run_cron_job("fall-back")
        .await
        .exits(1)
        .says("there is no Lease");
    assert!(has_annotation(&scene, "plain", marks::HOOK).await);
    management
        .create("Lease", marks::LEASE, last_renewed(601))
        .await;
    let output = offramp.run_cron_job("fall-back").await.exits(0);
    output
        .says("5 Machines handed")
        .says("its Node has another providerID");
    // An administrator's rights reach further than the CronJob's, and the shard still holds.
    scene
        .on_management("fall-back")
        .await
        .exits(0)
        .says("0 Machines handed");

    for (machine, _) in going {
        assert!(
            !has_annotation(&scene, machine, marks::HOOK).await,
            "{machine}"
        );
    }
    for (machine, cluster) in staying {
        assert!(
            has_annotation(&scene, machine, marks::HOOK).await
                && !is_released(&scene, cluster).await,
            "{machine}"
        );
    }
    assert!(has_annotation(&elsewhere, "old", marks::HOOK).await);
    management.gone("Machine", "plain").await;
}

#[tokio::test]
async fn a_node_that_has_been_dead_for_minutes_needs_no_turn_in_a_fall_back() {
    let scene = Scene::managed("dead-fall-back").await;
    scene
        .management
        .annotate("Cluster", CLUSTER, pace::MAX_CONCURRENT_DRAINS, "1")
        .await;
    let offramp = scene.install(json!({})).await;
    let node = hooked_machine(&scene, "old", CLUSTER).await;
    scene
        .management
        .create("Lease", marks::LEASE, last_renewed(601))
        .await;
    scene.power_off(&node).await;
    let is_dead = |machine: &Value| condition(machine, "NodeReady")["reason"] == "NodeReadyUnknown";
    scene
        .management
        .until("Machine", "old", "shows its dead Node", is_dead)
        .await;
    scene.management.delete("Machine", "old").await;
    cluster_api_reaches(&scene, "old", "WaitingForPreDrainHook").await;
    // So far it may be a flap.
    offramp
        .run_cron_job("fall-back")
        .await
        .exits(0)
        .says("it needs a turn");

    let long_ago = Timestamp::now() - seconds(300);
    change_conditions(&scene, "old", |conditions| {
        let ready = conditions
            .iter_mut()
            .find(|it| it["type"] == "NodeReady")
            .unwrap();
        ready["lastTransitionTime"] = json!(long_ago.strftime("%FT%TZ").to_string());
    })
    .await;
    offramp
        .run_cron_job("fall-back")
        .await
        .exits(0)
        .says("1 Machine handed");
}

#[tokio::test]
async fn with_no_leader_status_says_what_the_fall_back_then_does() {
    let scene = Scene::managed("foretold").await;
    let mut offramp = scene.offramp().await;
    for machine in ["free", "held"] {
        scene.machine(machine).await;
        scene.hooked(machine).await;
    }
    scene.on_management("hold held").await.exits(0);
    scene
        .management
        .annotate("Machine", "free", marks::OVERRIDE_PDBS_AFTER, "1h")
        .await;
    let status = async || scene.on_management("status -n foretold").await.exits(0);
    assert!(!status().await.stdout.contains("no record moves"));

    offramp.process("orchestrator").kill();
    scene
        .management
        .patch("Lease", marks::LEASE, last_renewed(700))
        .await;
    delete_all(&scene, &["free", "held"]).await;
    status()
        .await
        .says("no record moves, because offramp in foretold has no lasting leader")
        .says("fall-back will hand to Cluster API: free\n")
        .says("that ends the hard deadline of free")
        .says("fall-back will leave held, because it is held")
        .says("fall-back in foretold: No CronJob will fall back");
    let is_cron_job = |it: &&Value| it["kind"] == "CronJob" && name(it) == "offramp-fall-back";
    scene
        .management
        .apply(offramp.manifests.iter().find(is_cron_job).unwrap())
        .await;
    status().await.says("fall-back in foretold: From 20");

    let done = offramp.run_cron_job("fall-back").await.exits(0);
    done.says("Handed over: Machine foretold/free")
        .says("deadline of Machine foretold/free no longer applies")
        .says("foretold/held, because it is held");

    // A leader that keeps crashing renews the Lease all the same.
    let long_ago = (Timestamp::now() - seconds(700)).to_string();
    let mut crash_loop = offramp_tests::api::merged(
        last_renewed(0),
        &annotated(marks::UNSTEADY_SINCE, &long_ago),
    );
    crash_loop["spec"]["leaseDurationSeconds"] = json!(600);
    scene
        .management
        .patch("Lease", marks::LEASE, crash_loop)
        .await;
    status()
        .await
        .says("no leader has lasted for a minute")
        .says("no record moves");
}

#[tokio::test]
async fn status_names_a_managed_cluster_that_no_installation_selects() {
    let scene = Scene::managed("unselected").await;
    let _offramp = scene
        .offramp_with(json!({"clusterSelector": "shard=a"}))
        .await;
    let status = async || {
        scene
            .on_management("status -n unselected")
            .await
            .exits(0)
            .stdout
    };
    eventually("it leads", async || {
        status().await.contains("offramp in unselected: healthy")
    })
    .await;
    assert!(
        status()
            .await
            .contains("no orchestrator of any installation selects")
    );
    scene
        .management
        .patch("Cluster", CLUSTER, labelled("shard", "a"))
        .await;
    assert!(!status().await.contains("no record moves"));
}
