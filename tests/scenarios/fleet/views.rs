//! What an operator sees in `kubectl offramp why` and `status`, and in the CLI's hints.

use offramp_kinds::marks::pace::MAX_CONCURRENT_DRAINS;
use offramp_tests::api::items;
use offramp_tests::control_plane::ADMIN_TOKEN;
use offramp_tests::process::Process;
use offramp_tests::relay::Relay;

use super::*;

#[tokio::test]
async fn why_finds_a_machine_by_every_name_from_any_namespace_also_once_it_is_gone() {
    let (scene, elsewhere) = (
        Scene::managed("any-name").await,
        Scene::unmanaged("any-name-2").await,
    );
    let _offramp = scene.offramp().await;
    let node = scene.machine("well-named").await;
    scene.deploy("held", 1, json!({})).await;
    scene
        .budget("held", "held", json!({"minAvailable": 1}))
        .await;
    scene.remove("well-named").await;
    scene.blocked_by("well-named", "BudgetNeverAllows").await;

    let by_node = format!("node/{node}");
    let forms = [
        "machine/well-named",
        "machine well-named",
        "any-name/well-named",
        &by_node,
    ];
    for form in forms {
        let answer = elsewhere
            .on_management(&format!("why {form}"))
            .await
            .exits(0);
        answer
            .says("Machine: any-name/well-named")
            .says("BudgetNeverAllows");
    }
    elsewhere
        .on_management("why well-named -n default")
        .await
        .exits(1)
        .says("does not exist");

    // Scripts filter on these fields, so the JSON must have them even when they are false or empty.
    let answer = elsewhere
        .on_management("why well-named -o json")
        .await
        .json();
    assert_eq!(answer["blockers"][0]["waitingCanHelp"], false);
    assert_eq!(answer["record"]["forced"], json!([]));
    assert_eq!(answer["record"]["plan"][0]["lostVolumes"], json!([]));
    let dry_run = scene
        .on_workload(&format!("drain {node} --dry-run -o json"))
        .await
        .json();
    assert_eq!(dry_run["nodes"][0]["pods"][0]["lostVolumes"], json!([]));

    unblock(&scene).await;
    scene.finished("well-named").await;
    for form in forms {
        let answer = elsewhere.on_management(&format!("why {form}")).await;
        answer.exits(0).says("Finished");
    }
}

#[tokio::test]
async fn a_finished_record_tells_what_held_it_and_what_was_lost() {
    let scene = Scene::managed("story").await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    deploy_on(&scene, "db", &node, json!({})).await;
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    scene.pod("debug", &node, json!({})).await;
    scene.remove("old").await;
    for budget in ["held", "db"] {
        scene.blocked_by("old", "BudgetNeverAllows").await;
        tokio::time::sleep(seconds(4)).await;
        scene.workload.delete("PodDisruptionBudget", budget).await;
    }

    let record = scene.finished("old").await;
    let story = scene.on_management("why machine/old").await.exits(0);
    let story = story
        .says(&record.trace_id)
        .says("Lost:    Pod story/debug, which nothing recreates");
    let seconds_held_by = |budget: &str| {
        let is_its = |line: &&str| line.starts_with("BudgetNeverAllows") && line.ends_with(budget);
        let row = story.stdout.lines().find(is_its).expect(&story.stdout);
        let lasted = row.split_whitespace().nth(1).unwrap();
        offramp_kinds::time::parse_duration(lasted)
            .unwrap()
            .as_secs()
    };
    let (held, db) = (seconds_held_by("story/held"), seconds_held_by("story/db"));
    assert!(3 <= held && held < db, "{}", story.stdout);
}

#[tokio::test]
async fn a_mistyped_mode_and_a_release_that_was_forgotten_get_an_event_and_show_in_status() {
    let scene = Scene::on(Lab::shared(), "mistakes", labelled(marks::MODE, "Managed")).await;
    let released = json!({"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {marks::RELEASED: "true"}}});
    scene
        .add_cluster("released", scene.link.port, released)
        .await;
    let mut offramp = scene.offramp().await;

    let mistyped = scene.event("InvalidConfiguration").await;
    assert!(
        mistyped["message"]
            .as_str()
            .unwrap()
            .contains("\"Managed\" is neither")
    );
    let forgotten = scene.event("StillReleased").await;
    assert_eq!(forgotten["involvedObject"]["name"], "released");
    let status = scene.on_management("status -n mistakes").await.exits(0);
    let status = status
        .says("offramp in mistakes: healthy")
        .says("\"Managed\" is neither")
        .says("manage, released");

    for command in commands(&status.stdout) {
        run_as_printed(&scene, "management", command).await;
    }
    let status = scene
        .on_management("status -n mistakes -o json")
        .await
        .json();
    // `observe` would lift the holds of a Cluster whose label was meant to be `manage`.
    for (cluster, mode) in items(&status["clusters"]).iter().zip(["manage"; 2]) {
        let found = (
            &cluster["mode"],
            &cluster["released"],
            &cluster["invalidSettings"],
        );
        assert_eq!(found, (&json!(mode), &json!(false), &json!([])));
    }
    assert_eq!(scene.events("StillReleased").await.len(), 1);

    offramp
        .process("orchestrator")
        .signal(process::Signal::TERM);
    offramp.process("orchestrator").exited().await;
    let status = scene.on_management("status -n mistakes").await;
    status.says("offramp in mistakes: NOT healthy; no orchestrator leads");
}

#[tokio::test]
async fn a_rollout_shows_as_done_draining_blocked_and_queued_and_can_be_watched() {
    let scene = Scene::managed("rollout").await;
    annotate_cluster(&scene, MAX_CONCURRENT_DRAINS, "2").await;
    let _offramp = scene.offramp().await;
    scene
        .create_pool("MachineDeployment", "md-view", 4, json!({}))
        .await;
    let machines = scene.pool_machines("md-view", 4).await;
    for (index, machine) in machines.iter().enumerate().skip(1) {
        let web = labelled("app", "web");
        scene
            .pod(&format!("web-{index}"), &scene.node(machine), web)
            .await;
    }
    scene.budget("web", "web", json!({"minAvailable": 3})).await;
    let watch = |arguments: &str, log: &str| {
        Process::start(scene.cli("management", arguments), scene.folder.join(log))
    };
    let mut rollout = watch("why md/md-view --watch", "rollout.log");
    let status = watch("status -n rollout --watch", "status.log");
    let shows = async |process: &Process, line: &str| {
        eventually(line, async || process.log().contains(line)).await;
    };
    shows(
        &rollout,
        "machinedeployment/md-view: 0 done, 0 draining, 0 blocked, 0 queued",
    )
    .await;

    for machine in &machines {
        scene.hooked(machine).await;
    }
    let none = json!({"spec": {"replicas": 0}});
    scene
        .management
        .patch("MachineDeployment", "md-view", none)
        .await;
    shows(&rollout, "1 done, 0 draining, 2 blocked, 1 queued").await;
    shows(
        &status,
        "rollout/prod: mode manage; pace 2 at once; 1 queued, 0 running, 2 need a person",
    )
    .await;

    // A Machine counts as queued a moment before its record names its place.
    eventually("a record has the blocker Queued", async || {
        let records = scene.records().await.into_iter();
        let mut blockers = records.flat_map(|record| record.status.unwrap_or_default().blockers);
        blockers.any(|blocker| blocker.reason == "Queued")
    })
    .await;
    let answer = scene
        .on_management("why machinedeployment/md-view -o json")
        .await
        .json();
    assert_eq!(answer["done"], json!([machines[0]]));
    let causes = items(&answer["causes"]);
    assert_eq!(causes.len(), 2, "{causes:?}");
    assert_eq!(causes[0]["blocker"]["causes"][0]["name"], "web");
    assert_eq!(causes[0]["machines"], answer["blocked"]);
    assert_eq!(causes[1]["machines"], answer["queued"]);
    let screen = scene.on_management("why machinedeployment md-view").await;
    screen
        .exits(0)
        .says("wants 0 Machines")
        .says("BudgetNeverAllows (needs action)");

    // Nothing changes now, so nothing is printed.
    tokio::time::sleep(seconds(12)).await;
    let printed = rollout.log();
    stays(seconds(5), "the watch is silent", async || {
        rollout.log() == printed
    })
    .await;
    scene.workload.delete("PodDisruptionBudget", "web").await;
    shows(&rollout, "4 done, 0 draining, 0 blocked, 0 queued").await;
    rollout.signal(process::Signal::INT);
    assert!(rollout.exited().await.success());
}

#[tokio::test]
async fn the_undo_hint_covers_every_node_that_was_cordoned() {
    let scene = Scene::unmanaged("undo-all").await;
    let nodes = [
        scene.machine("a").await,
        scene.machine("b").await,
        scene.machine("c").await,
    ];
    deploy_on(&scene, "held", &nodes[1], json!({})).await;
    scene
        .budget("held", "held", json!({"minAvailable": 1}))
        .await;
    let command = scene.cli("workload", &format!("drain {}", nodes.join(" ")));
    let mut drain = Process::start(command, scene.folder.join("drain.log"));
    eventually("the second Node blocks", async || {
        drain.log().contains("can never allow")
    })
    .await;

    drain.signal(process::Signal::INT);
    assert_eq!(drain.exited().await.code(), Some(3));
    let log = drain.log();
    let hint = log.lines().find(|line| line.contains("kubectl uncordon"));
    run_as_printed(&scene, "workload", hint.expect(&log)).await;
    for node in nodes {
        assert!(!is_cordoned(&scene, &node).await, "{node}");
    }
}

#[tokio::test]
async fn a_kubeconfig_with_an_empty_current_context_leaves_the_choice_to_the_next() {
    let scene = Scene::unmanaged("two-files").await;
    let empty = scene.folder.join("empty");
    std::fs::write(
        &empty,
        "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\n",
    )
    .unwrap();
    let mut why = scene.cli("management", "why cluster/prod");
    why.env(
        "KUBECONFIG",
        std::env::join_paths([empty, scene.folder.join("management")]).unwrap(),
    );
    process::run(why)
        .await
        .exits(0)
        .says("two-files/prod, not being deleted");
}

#[tokio::test]
async fn why_and_status_read_no_finished_record_but_the_targets_own() {
    const RECORDS: usize = 40;
    const RECORD_BYTES: usize = 200_000;
    let scene = Scene::unmanaged("old-records").await;
    scene
        .create_pool("MachineDeployment", "md-old", 0, json!({}))
        .await;
    // They are stored as the first release did, with no label and no state.
    for name in (0..RECORDS).map(|index| format!("gone-{index}")) {
        let spec = json!({
            "namespace": scene.name, "cluster": "prod", "machine": name, "machineUID": name, "mode": "manage",
            "infrastructure": {"apiGroup": "", "kind": "", "name": "x".repeat(RECORD_BYTES)},
        });
        scene
            .management
            .create("MachineRemoval", &name, json!({"spec": spec}))
            .await;
        let status = json!({"step": "Finished", "node": format!("node-{name}"), "completionTime": "2026-01-01T00:00:00.000000Z"});
        scene
            .management
            .try_patch_status("MachineRemoval", &name, json!({"status": status}))
            .await
            .unwrap();
    }
    let relay = Relay::to(scene.lab.management.port).await;
    let kubeconfig = scene
        .lab
        .management
        .kubeconfig(relay.port, ADMIN_TOKEN, &scene.name);
    std::fs::write(scene.folder.join("counted"), kubeconfig).unwrap();

    for (arguments, words) in [
        ("why", "No Machine is being removed"),
        ("status", "old-records/prod"),
        ("why cluster/prod", "not being deleted"),
        ("why md/md-old", "wants 0 Machines"),
        ("why machine/gone-7", "Finished"),
        ("why node/node-gone-7", "old-records/gone-7"),
    ] {
        let before = relay.bytes_delivered();
        let output =
            process::run(scene.cli("counted", &format!("{arguments} -n old-records"))).await;
        output.exits(0).says(words);
        let read = (relay.bytes_delivered() - before) as usize;
        // Other scenes' open records are read too.
        assert!(
            read < RECORDS * RECORD_BYTES / 2,
            "{arguments} read {read} bytes"
        );
    }
    for index in 0..RECORDS {
        scene
            .management
            .delete("MachineRemoval", &format!("gone-{index}"))
            .await;
    }
}
