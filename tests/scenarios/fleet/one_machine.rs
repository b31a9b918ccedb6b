//! `kubectl offramp force` and `hold`, which hurry or stop the removal of one Machine.

use offramp_kinds::marks::pace::{DRAIN_WINDOW, FORCED_AT, HOLD};

use super::*;

#[tokio::test]
async fn force_shows_its_cost_asks_and_endangers_no_other_machine() {
    let scene = one_at_a_time("force").await;
    annotate_cluster(&scene, marks::OVERRIDE_PDBS_AFTER, "24h").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    let node = scene.machine("urgent").await;
    for app in ["db", "web", "free"] {
        deploy_on(&scene, app, &node, json!({})).await;
    }
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    let pod = async |app| name(&scene.pods(app).await[0]).to_owned();
    let (db, web, free, held) = (
        pod("db").await,
        pod("web").await,
        pod("free").await,
        pod("held").await,
    );

    let live = scene.on_management("force machine/urgent --yes").await;
    live.exits(1).says("is not being deleted");
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    scene.remove("urgent").await;
    let queued = scene.blocked_by("urgent", "Queued").await;
    let holder = format!("it waits for Machine {}/old", scene.name);
    assert!(queued.message.contains(&holder), "{queued:?}");

    // stdin is empty, so the confirmation is not given.
    let refused = scene.on_management("force machine/urgent").await;
    let shown = refused
        .exits(1)
        .says("Go ahead?")
        .says("nothing was changed")
        .stdout;
    let row = |pod: &str| {
        let line = shown.lines().find(|line| line.contains(pod));
        line.map(|line| line.split_whitespace().skip(1).take(2).collect::<Vec<_>>())
    };
    assert_eq!(row(&db), Some(vec!["force/db", "refuses"]), "{shown}");
    assert_eq!(row(&web), Some(vec!["force/web", "allows,"]), "{shown}");
    assert_eq!((row(&free), row(&held)), (None, None), "{shown}");
    assert!(!has_annotation(&scene, "urgent", FORCED_AT).await);
    scene
        .on_management("force urgent --override-pdbs-after 0 --yes")
        .await
        .exits(2);
    let elsewhere = scene.on_management("force urgent -n default --yes").await;
    elsewhere
        .exits(1)
        .says("There is one of that name in force");

    scene
        .on_management("force machine urgent --override-pdbs-after 35S --yes")
        .await
        .exits(0);
    let record = scene.finished("urgent").await;
    let forced: Vec<_> = record.forced.iter().map(|it| &it.pod.name).collect();
    assert_eq!(forced, [&db]);
    let asked: Vec<_> = record
        .requests
        .iter()
        .map(|it| it.annotation.as_str())
        .collect();
    assert_eq!(asked, [FORCED_AT, marks::OVERRIDE_PDBS_AFTER]);
    assert_eq!(
        record.requests[1].time.0,
        record.requests[0].value.parse().unwrap()
    );
    let story = scene.on_management("why urgent").await.exits(0);
    story
        .says("override-pdbs-after=35s")
        .says("past PodDisruptionBudget force/db");
    assert_eq!(pod("held").await, held);
}

#[tokio::test]
async fn force_changes_nothing_if_a_pod_arrives_while_its_question_is_open() {
    let scene = Scene::managed("force-late").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    annotate_cluster(&scene, marks::OVERRIDE_PDBS_AFTER, "1m").await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;

    // `--skip-volume-wait` sets no hard deadline itself. But forcing the Machine takes it out of the queue, and then
    // the Cluster's deadline applies, so the command has to show which pods could be deleted.
    let (question, mut answer) = std::io::pipe().unwrap();
    let mut command = scene.cli("management", "force old --skip-volume-wait");
    command.stdin(question);
    let mut force = process::Process::start(command, scene.folder.join("force.log"));
    eventually("it asks", async || force.log().contains("Go ahead?")).await;
    assert!(force.log().contains("force-late/held"), "{}", force.log());
    scene.pod("late", &node, labelled("app", "held")).await;
    std::io::Write::write_all(&mut answer, b"y\n").unwrap();

    assert_eq!(force.exited().await.code(), Some(1));
    assert!(
        force
            .log()
            .contains("Pod force-late/late could now be deleted too")
    );
    assert!(!has_annotation(&scene, "old", FORCED_AT).await);
}

#[tokio::test]
async fn a_hold_stops_evictions_keeps_the_cordon_and_uses_up_no_deadline() {
    let scene = Scene::managed("hold").await;
    let _offramp = scene
        .offramp_with(orchestrator(json!({"fallbackAfter": "10s"})))
        .await;
    let node = blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    // The record names the budget even before the cordon. A request for the pod shows that the drain is under way.
    eventually("drain has asked for the pod", async || {
        !scene.evictions().is_empty()
    })
    .await;

    scene.on_management("hold machine/old").await.exits(0);
    let held = scene.blocked_by("old", "Held").await;
    let used = scene.record("old", "exists", |_| true).await.clocks;
    unblock(&scene).await;
    stays(seconds(25), "nothing is evicted", async || {
        scene.accepted_evictions().is_empty()
    })
    .await;
    assert!(is_cordoned(&scene, &node).await && has_annotation(&scene, "old", marks::HOOK).await);
    assert_eq!(scene.record("old", "exists", |_| true).await.clocks, used);
    scene
        .on_management("why -n hold")
        .await
        .exits(0)
        .says("Held");
    scene
        .on_management("force old --yes")
        .await
        .exits(1)
        .says("is held");

    super::remedies::follow(&scene, &held, "--undo").await;
    let record = scene.finished("old").await;
    assert_offramp_drained(&scene, &record);
    assert!(record.clocks.drain_seconds < used.drain_seconds + 25);
    let requests = record.requests.iter();
    let requests: Vec<_> = requests.map(|it| (&*it.annotation, &*it.value)).collect();
    assert_eq!(requests, [(HOLD, "true"), (HOLD, "(removed)")]);
    assert!(
        record
            .waits
            .iter()
            .any(|it| it.reason == "Held" && it.seconds >= 25)
    );
}

#[tokio::test]
async fn a_machine_that_offramp_does_not_hold_can_be_neither_held_nor_forced() {
    let scene = Scene::unmanaged("not-ours").await;
    blocked_machine(&scene, json!({})).await;
    scene.management.delete("Machine", "old").await;
    cluster_api_reaches(&scene, "old", "DrainingNode").await;

    scene
        .on_management("hold old")
        .await
        .exits(1)
        .says("hook is not on it");
    let refusal = scene.on_management("force old --yes").await.exits(1);
    assert!(!has_annotation(&scene, "old", HOLD).await);
    assert!(!has_annotation(&scene, "old", FORCED_AT).await);

    run_as_printed(&scene, "management", commands(&refusal.stderr)[0]).await;
    scene.management.gone("Machine", "old").await;
}

#[tokio::test]
async fn after_a_force_why_gives_the_time_and_an_undo_keeps_the_pod() {
    let scene = Scene::managed("force-undo").await;
    annotate_cluster(&scene, DRAIN_WINDOW, closed_window()).await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, annotated(marks::OVERRIDE_PDBS_AFTER, "0")).await;
    let pod = name(&scene.pods("held").await[0]).to_owned();
    scene.remove("old").await;
    let closed = scene.blocked_by("old", "WindowClosed").await;
    scene
        .on_management("force old --dry-run")
        .await
        .exits(0)
        .says(&pod)
        .says("Nothing was changed");
    assert!(!has_annotation(&scene, "old", FORCED_AT).await);

    super::remedies::follow(&scene, &closed, "--now").await;
    let held = scene.blocked_by("old", "BudgetNeverAllows").await;
    assert!(
        held.delete_time.is_none() && !held.waiting_can_help,
        "{held:?}"
    );

    scene
        .on_management("force old --override-pdbs-after 70s --yes")
        .await
        .exits(0);
    let is_due = |it: &RemovalStatus| it.blockers.iter().any(|it| it.delete_time.is_some());
    let record = scene.record("old", "has the time", is_due).await;
    let (blocker, start) = (&record.blockers[0], record.drain.unwrap().start_time.0);
    let due = blocker.delete_time.clone().unwrap().0;
    // The deadline, less the pod's 30 s of grace.
    assert!(
        blocker.waiting_can_help && due >= start + seconds(35),
        "{blocker:?}"
    );
    let why = scene.on_management("why old").await.exits(0);
    let why = why
        .says("the hard deadline deletes the pod at ")
        .says("deleted in ")
        .says("--undo");
    assert!(!why.stdout.contains("last resort"), "{}", why.stdout);

    scene
        .on_management("force old --undo")
        .await
        .exits(0)
        .says("no longer forced");
    let annotations =
        scene.management.get("Machine", "old").await["metadata"]["annotations"].clone();
    assert_eq!(
        (
            &annotations[marks::OVERRIDE_PDBS_AFTER],
            &annotations[FORCED_AT]
        ),
        (&json!("0"), &Value::Null)
    );
    scene
        .record("old", "needs a person again", |it| {
            it.needs_person() && !is_due(it)
        })
        .await;
    let left = offramp_kinds::time::elapsed(jiff::Timestamp::now(), due);
    stays(left + seconds(10), "the pod stays", async || {
        !is_deleting(&scene.workload.get("Pod", &pod).await)
    })
    .await;

    // The time that is given is the time at which the pod goes.
    scene
        .on_management("force old --override-pdbs-after 105s --yes")
        .await
        .exits(0);
    let due = scene.record("old", "has the time", is_due).await.blockers[0]
        .delete_time
        .clone()
        .unwrap()
        .0;
    scene.finished("old").await;
    let requests = scene.requests();
    let deletion = requests
        .iter()
        .find(|it| it.name == pod && it.verb == "delete" && !it.is_dry_run);
    assert!(
        deletion.unwrap().time >= due - seconds(1),
        "{due} {deletion:?}"
    );
}

#[tokio::test]
async fn a_hold_says_why_wherever_it_is_shown() {
    let scene = Scene::managed("hold-reason").await;
    let _offramp = scene.offramp().await;
    busy_machine(&scene, "old").await;
    scene.hooked("old").await;
    scene
        .on_management("hold old --reason False")
        .await
        .exits(2);
    let hold = "kubectl offramp hold old --reason 'restoring `db`, ask ops'";
    scene.shell("management", hold).await.exits(0);
    scene.on_management("hold old").await.exits(0);
    scene
        .on_management("status -n hold-reason")
        .await
        .exits(0)
        .says("ask ops");

    scene.remove("old").await;
    let held = scene.blocked_by("old", "Held").await;
    assert!(held.message.contains("restoring `db`, ask ops"), "{held:?}");
    super::remedies::follow(&scene, &held, "--undo").await;
    assert_eq!(
        scene.finished("old").await.requests[0].value,
        "restoring `db`, ask ops"
    );
}

#[tokio::test]
async fn a_log_has_a_blockers_first_remedy_and_a_report_has_each_on_its_own_line() {
    let scene = Scene::managed("one-remedy").await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    let log = scene
        .on_workload(&format!("drain {node} --timeout 5s"))
        .await
        .exits(3)
        .stdout;
    let line = log.lines().find(|it| it.starts_with("blocked: ")).unwrap();
    assert!(
        commands(line).len() == 1 && line.ends_with("other ways)"),
        "{log}"
    );
    assert!(
        log.lines().all(|it| commands(it).len() <= 1) && log.contains("  Or: Loosen"),
        "{log}"
    );

    scene.remove("old").await;
    let event = scene.event("BudgetNeverAllows").await.to_string();
    assert_eq!(commands(&event).len(), 1, "{event}");
}
