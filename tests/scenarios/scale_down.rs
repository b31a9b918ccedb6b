//! Scale-downs, against the real MachineSet and MachineDeployment reconcilers.
//!
//! The "victims" are the Machines that a plan chooses. offramp "marks" them with Cluster API's `delete-machine`
//! annotation, and then lowers the pool's count. Cluster API must then delete exactly those Machines.

use std::collections::BTreeSet;

use offramp_tests::api::items;
use offramp_tests::jaeger::Jaeger;
use offramp_tests::process::Process;

use crate::support::*;

type Names = BTreeSet<String>;

/// Changes that give a pool's Machines a pre-terminate hook. A deleted Machine then stays, so that a test can see which
/// ones Cluster API chose.
fn with_pre_terminate_hook() -> Value {
    json!({"spec": {"template": annotated(&format!("{}/test", capi::PRE_TERMINATE_HOOKS), "")}})
}

fn victims(answer: &Value) -> Names {
    items(&answer["plan"]["victims"])
        .iter()
        .map(|victim| victim["machine"].as_str().unwrap().to_owned())
        .collect()
}

async fn machines_where(scene: &Scene, pool: &str, check: impl Fn(&Value) -> bool) -> Names {
    scene
        .management
        .list("Machine", &format!("pool={pool}"))
        .await
        .iter()
        .filter(|machine| check(machine))
        .map(|machine| name(machine).to_owned())
        .collect()
}

async fn marked(scene: &Scene, pool: &str) -> Names {
    machines_where(scene, pool, |machine| {
        !is_deleting(machine)
            && machine["metadata"]["annotations"][capi::DELETE_MACHINE].is_string()
    })
    .await
}

async fn assert_exactly_these_go(scene: &Scene, pool: &str, expected: &Names) {
    eventually("the victims are deleting", async || {
        machines_where(scene, pool, is_deleting).await.len() >= expected.len()
    })
    .await;
    stays(
        seconds(3),
        &format!("exactly {expected:?} go"),
        async || machines_where(scene, pool, is_deleting).await == *expected,
    )
    .await;
    assert_eq!(marked(scene, pool).await, Names::new());
}

async fn until_healthy(scene: &Scene, pool: &str, count: usize) {
    eventually("all are healthy", async || {
        machines_where(scene, pool, |it| {
            condition(it, "NodeHealthy")["status"] == "True"
        })
        .await
        .len()
            == count
    })
    .await;
}

async fn pin_a_pod_to(scene: &Scene, machine: &str) {
    scene
        .deploy(
            "pinned",
            1,
            json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": scene.node(machine)}}}),
        )
        .await;
}

async fn scale(scene: &Scene, kind: &str, pool: &str, replicas: u32) {
    scene
        .management
        .patch(kind, pool, json!({"spec": {"replicas": replicas}}))
        .await;
}

#[tokio::test]
async fn one_machine_goes_when_two_are_still_provisioning() {
    let scene = Scene::unmanaged("provisioning").await;
    scene
        .create_pool("MachineSet", "pool", 1, with_pre_terminate_hook())
        .await;
    let first = scene.pool_machines("pool", 1).await.remove(0);
    scene
        .management
        .patch(
            "LabMachineTemplate",
            "pool",
            json!({"spec": {"template": annotated(sim::PROVISIONING, "")}}),
        )
        .await;
    scene
        .management
        .patch(
            "MachineSet",
            "pool",
            json!({"spec": {"replicas": 3, "template": annotated(sim::PROVISIONING, "")}}),
        )
        .await;
    eventually("there are three", async || {
        machines_where(&scene, "pool", |_| true).await.len() == 3
    })
    .await;

    let mut named = BTreeSet::new();
    for flags in ["--dry-run", "--dry-run", "", "", "--dry-run"] {
        named.insert(victims(
            &scene
                .on_management(&format!(
                    "scale-down ms/pool --to 2 --strategy Oldest -o json {flags}"
                ))
                .await
                .exits(0)
                .json(),
        ));
    }
    let only = named.pop_first().unwrap();
    assert!(named.is_empty() && only.len() == 1 && !only.contains(&first));
    assert_exactly_these_go(&scene, "pool", &only).await;
}

#[tokio::test]
async fn cluster_apis_strategies_name_the_machines_that_it_deletes() {
    let scene = Scene::unmanaged("strategies").await;
    let compare = async |(seed, order): (u64, &str)| {
        let pool = format!("pool{seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        scene
            .create_pool(
                "MachineSet",
                &pool,
                0,
                offramp_tests::api::merged(
                    with_pre_terminate_hook(),
                    &json!({"spec": {"deletion": {"order": order}}}),
                ),
            )
            .await;
        // Cluster API reads the clock anew for each comparison, so Machines of the same age come in an order that
        // depends on chance. Creation times have whole seconds, so each Machine is made in a second of its own.
        for count in 1..=5 {
            scale(&scene, "MachineSet", &pool, count).await;
            eventually("it exists", async || {
                machines_where(&scene, &pool, |_| true).await.len() == count as usize
            })
            .await;
            tokio::time::sleep(seconds(1)).await;
        }
        let mut machines = scene.pool_machines(&pool, 5).await;
        until_healthy(&scene, &pool, 5).await;
        random.shuffle(&mut machines);
        if random.bool() {
            scene
                .management
                .annotate("Machine", &machines[0], capi::DELETE_MACHINE, "")
                .await;
        }
        if random.bool() {
            let pressure =
                json!({"status": {"conditions": [{"type": "DiskPressure", "status": "True"}]}});
            scene
                .workload
                .try_patch_status("Node", &scene.node(&machines[1]), pressure)
                .await
                .unwrap();
            scene
                .management
                .until("Machine", &machines[1], "is unhealthy", |it| {
                    condition(it, "NodeHealthy")["status"] == "False"
                })
                .await;
        }
        let to = random.u32(1..3);
        let planned = scene
            .on_management(&format!(
                "scale-down machineset/{pool} --to {to} --strategy {order} --dry-run -o json"
            ))
            .await
            .exits(0);
        scale(&scene, "MachineSet", &pool, to).await;
        assert_exactly_these_go(&scene, &pool, &victims(&planned.json())).await;
    };
    futures::future::join_all(
        (0..6)
            .zip(["Oldest", "Newest", "Random"].into_iter().cycle())
            .map(compare),
    )
    .await;
}

#[tokio::test]
async fn with_rivals_and_a_caller_that_dies_exactly_the_named_machines_go() {
    let scene = Scene::unmanaged("rivals").await;
    scene
        .create_pool("MachineSet", "pool", 3, with_pre_terminate_hook())
        .await;
    scene.pool_machines("pool", 3).await;
    tokio::time::sleep(seconds(1)).await;
    scale(&scene, "MachineSet", "pool", 6).await;
    let machines = scene.pool_machines("pool", 6).await;

    // This caller is killed once its first mark shows. The kill may come late, so --mark-only makes sure that it never
    // gets to lower the count.
    let mut dying = Process::start(
        scene.cli(
            "management",
            "scale-down ms/pool --to 2 --strategy newest --mark-only",
        ),
        scene.folder.join("dying.log"),
    );
    let mut changes = std::pin::pin!(scene.management.watch("Machine"));
    loop {
        let (machine, _) = futures::StreamExt::next(&mut changes).await.unwrap();
        let is_marked = !machine["metadata"]["annotations"][capi::DELETE_MACHINE].is_null();
        if is_marked {
            break;
        }
    }
    dying.kill();
    assert_eq!(
        scene.management.get("MachineSet", "pool").await["spec"]["replicas"],
        6
    );
    // A Machine that is already being deleted counts as a victim before any other, even with no mark.
    let unmarked = machines_where(&scene, "pool", |it| {
        it["metadata"]["annotations"][capi::DELETE_MACHINE].is_null()
    })
    .await
    .pop_last()
    .unwrap();
    scene.management.delete("Machine", &unmarked).await;

    let ask = async |flags: &str| {
        scene
            .on_management(&format!("scale-down ms/pool -o json {flags}"))
            .await
    };
    let (few, many) = tokio::join!(
        ask("--to 4 --strategy oldest"),
        ask("--to 3 --strategy random")
    );
    let mut named = victims(&many.exits(0).json());
    // The higher count loses if it comes second, because that would scale up.
    named.extend(if few.code == 0 {
        victims(&few.json())
    } else {
        few.says("never scales up")
            .stdout
            .lines()
            .map(str::to_owned)
            .collect()
    });
    assert!(
        named.len() == 3
            && named.contains(&unmarked)
            && named.iter().all(|victim| machines.contains(victim)),
        "{named:?}"
    );
    assert_exactly_these_go(&scene, "pool", &named).await;
}

#[tokio::test]
async fn the_annotation_spares_a_blocked_machine_acts_once_and_is_traced() {
    let scene = Scene::managed("annotation").await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let mut offramp = scene
        .offramp_with(json!({"otlpEndpoint": jaeger.otlp_endpoint}))
        .await;
    offramp.start(&["scale-planner"]).await;
    scene
        .create_pool("MachineDeployment", "pool", 2, json!({}))
        .await;
    let machines = scene.pool_machines("pool", 2).await;
    // Cluster API would take the first by name.
    pin_a_pod_to(&scene, &machines[0]).await;
    scene
        .on_management("scale-down md/pool --to 1 --strategy random --dry-run")
        .await
        .exits(0)
        .says("Stranded: Pod annotation/pinned-")
        .says("a 2 -> 1");

    scene
        .management
        .annotate("MachineDeployment", "pool", marks::SCALE_DOWN_TO, "1")
        .await;
    assert!(
        scene.event("ScaledDown").await["message"]
            .as_str()
            .unwrap()
            .ends_with(&machines[1])
    );
    assert_eq!(scene.pool_machines("pool", 1).await, machines[..1]);
    let joined = async || {
        jaeger
            .query("/api/traces?service=offramp-scale-planner")
            .await
            .iter()
            .any(|trace| trace.to_string().contains("offramp-orchestrator"))
    };
    eventually("the planner's span is in its caller's trace", joined).await;

    scale(&scene, "MachineDeployment", "pool", 2).await;
    scene
        .management
        .annotate(
            "MachineDeployment",
            "pool",
            marks::SCALE_DOWN_TO,
            Value::Null,
        )
        .await;
    scene
        .management
        .annotate("MachineDeployment", "pool", marks::SCALE_DOWN_TO, "1")
        .await;
    stays(seconds(4), "the scale-up stands", async || {
        scene.management.get("MachineDeployment", "pool").await["spec"]["replicas"] == 2
    })
    .await;
    assert!(
        scene.events("ScaleDownRefused").await.is_empty(),
        "the MachineSet's copy is ignored"
    );
    scene
        .management
        .annotate("MachineDeployment", "pool", marks::SCALE_DOWN_TO, "few")
        .await;
    scene.event("ScaleDownRefused").await;
}

#[tokio::test]
async fn the_count_waits_until_cluster_api_has_seen_the_marks() {
    let scene = Scene::on(Lab::private(), "lagging", json!({})).await;
    scene
        .create_pool("MachineDeployment", "pool", 3, with_pre_terminate_hook())
        .await;
    let machines = scene.pool_machines("pool", 3).await;
    // Without a mark, Cluster API takes the first by name.
    pin_a_pod_to(&scene, &machines[0]).await;
    until_healthy(&scene, "pool", 3).await;

    let lag = scene.lab.hold_machine_cache();
    let catch_up = async {
        eventually("a victim is marked", async || {
            !marked(&scene, "pool").await.is_empty()
        })
        .await;
        tokio::time::sleep(seconds(5)).await;
        drop(lag);
    };
    let (answer, ()) = tokio::join!(
        scene.on_management("scale-down md/pool --to 2 -o json"),
        catch_up
    );
    let named = victims(&answer.exits(0).json());
    assert!(
        named.len() == 1 && !named.contains(&machines[0]),
        "{named:?}"
    );
    assert_exactly_these_go(&scene, "pool", &named).await;

    let lag = scene.lab.hold_machine_cache();
    scene
        .on_management("scale-down md/pool --to 1")
        .await
        .exits(1)
        .says("Cluster API has not confirmed");
    assert_eq!(
        scene.management.get("MachineDeployment", "pool").await["spec"]["replicas"],
        2
    );
    drop(lag);
    assert_exactly_these_go(&scene, "pool", &named).await;
    // To learn whether Cluster API's cache has the marks, the planner writes a question into the message of a Machine's
    // `Paused` condition. Cluster API answers by resetting it.
    eventually("no question is left on a Machine", async || {
        machines_where(&scene, "pool", |it| {
            condition(it, "Paused")["message"] != ""
        })
        .await
        .is_empty()
    })
    .await;
}

#[tokio::test]
async fn it_refuses_where_something_else_would_undo_or_redirect_it() {
    let scene = Scene::unmanaged("refusals").await;
    scene
        .create_pool("MachineDeployment", "pool", 2, with_pre_terminate_hook())
        .await;
    scene.pool_machines("pool", 2).await;
    let set = name(&scene.management.list("MachineSet", "").await[0]).to_owned();
    let refuses = async |arguments: &str, code, words| {
        drop(
            scene
                .on_management(&format!("scale-down {arguments}"))
                .await
                .exits(code)
                .says(words),
        )
    };
    refuses("md/pool --to 3", 1, "never scales up").await;
    refuses("md/pool --to -1", 2, "-1 is not in").await;
    refuses("md/pool --to 1 --strategy cheapest", 2, "least-disruption").await;
    refuses("md/absent --to 1", 1, "does not exist").await;
    refuses(
        "awsmachinepool/pool --to 3",
        1,
        "MachinePools are out of scope",
    )
    .await;
    refuses(
        "kubeadmcontrolplane/prod --to 1",
        1,
        "picks its own victims",
    )
    .await;
    refuses(
        &format!("ms/{set} --to 1"),
        1,
        "is owned by MachineDeployment pool",
    )
    .await;
    let minimum = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
    scene
        .management
        .annotate("MachineDeployment", "pool", minimum, "1")
        .await;
    refuses("md/pool --to 0 --dry-run", 3, "autoscaler minimum of 1").await;

    // A topology owns the count, so only marks are possible; the present count clears them.
    let topology = json!({
        "classRef": {"name": "class"}, "version": "v1.34.0",
        "workers": {"machineDeployments": [{"class": "worker", "name": "md", "replicas": 2}]},
    });
    scene
        .management
        .patch(
            "MachineDeployment",
            "pool",
            labelled("topology.cluster.x-k8s.io/deployment-name", "md"),
        )
        .await;
    scene
        .management
        .patch("Cluster", CLUSTER, labelled(offramp_tests::UNVALIDATED, ""))
        .await;
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"topology": topology}}))
        .await;
    refuses("md/pool --to 1", 1, "--mark-only").await;
    let answer = scene
        .on_management("scale-down md/pool --to 1 --mark-only -o json")
        .await
        .exits(0)
        .json();
    assert_eq!(marked(&scene, "pool").await, victims(&answer));
    scene
        .on_management("scale-down md/pool --to 2 --mark-only")
        .await
        .exits(0)
        .says("No Machine goes");
    assert!(marked(&scene, "pool").await.is_empty());
    scene
        .on_management("scale-down md/pool --to 1 --mark-only")
        .await
        .exits(0);
    scene.on_management("release --cluster prod").await.exits(0);
    assert!(marked(&scene, "pool").await.is_empty());

    scene
        .management
        .patch(
            "Cluster",
            CLUSTER,
            json!({"spec": {"topology": null, "paused": true}}),
        )
        .await;
    refuses("md/pool --to 1", 1, "is paused").await;
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": false}}))
        .await;
    scene
        .management
        .patch(
            "MachineDeployment",
            "pool",
            json!({"spec": {"template": {"spec": {"version": "v1.34.1"}}}}),
        )
        .await;
    eventually("a rollout has begun", async || {
        scene.management.list("MachineSet", "").await.len() == 2
    })
    .await;
    refuses("md/pool --to 1", 1, "is rolling out").await;
    assert!(marked(&scene, "pool").await.is_empty());
}

#[tokio::test]
async fn a_count_that_admission_rejects_leaves_no_mark() {
    let scene = Scene::unmanaged("rejected-count").await;
    scene
        .create_pool("MachineSet", "pool", 2, with_pre_terminate_hook())
        .await;
    scene.pool_machines("pool", 2).await;
    let rule = json!({
        "operations": ["UPDATE"], "apiGroups": ["cluster.x-k8s.io"], "apiVersions": ["*"], "resources": ["machinesets"],
    });
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": scene.name}});
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": "object.spec.replicas >= 2", "message": "pools keep two Machines", "reason": "Forbidden"}],
    }});
    scene
        .management
        .create("ValidatingAdmissionPolicy", &scene.name, policy)
        .await;
    let binding = json!({"spec": {"policyName": scene.name, "validationActions": ["Deny"]}});
    scene
        .management
        .create("ValidatingAdmissionPolicyBinding", &scene.name, binding)
        .await;
    let probe =
        r#"patch machineset pool --type merge --dry-run=server --patch {"spec":{"replicas":1}}"#;
    eventually("the policy is in force", async || {
        process::run(scene.tool("kubectl", "management", probe))
            .await
            .stderr
            .contains("pools keep two")
    })
    .await;

    let answer = scene
        .on_management("scale-down ms/pool --to 1")
        .await
        .exits(1)
        .says("pools keep two Machines");
    assert_eq!(marked(&scene, "pool").await, Names::new());
    assert!(
        scene.management.get("MachineSet", "pool").await["metadata"]["annotations"]
            [marks::SCALE_DOWN_PLAN]
            .is_null()
    );
    answer.says("admission policy");
}

#[tokio::test]
async fn a_request_that_waited_out_a_pause_does_not_undo_a_scale_up() {
    let scene = Scene::managed("stale-request").await;
    let mut offramp = scene.offramp().await;
    offramp.start(&["scale-planner"]).await;
    scene.create_pool("MachineSet", "pool", 2, json!({})).await;
    scene.hooked(&scene.pool_machines("pool", 2).await[0]).await;
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": true}}))
        .await;
    scene
        .management
        .until("MachineSet", "pool", "is paused", |set| {
            condition(set, "Paused")["status"] == "True"
        })
        .await;
    scene
        .management
        .annotate("MachineSet", "pool", marks::SCALE_DOWN_TO, "1")
        .await;
    stays(seconds(2), "nothing happens", async || {
        marked(&scene, "pool").await.is_empty()
    })
    .await;

    scale(&scene, "MachineSet", "pool", 3).await;
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": false}}))
        .await;
    let handled = scene
        .management
        .until("MachineSet", "pool", "is handled", |set| {
            set["metadata"]["annotations"][marks::SCALE_DOWN_HANDLED].is_string()
        })
        .await;
    assert_eq!(handled["spec"]["replicas"], 3);
}

#[tokio::test]
async fn the_real_scheduler_agrees_on_which_pods_are_stranded() {
    // Two Nodes of 8 cores, with one such pod on each.
    let check = async |(cores, stranded): (u32, bool)| {
        let scene = Scene::unmanaged(&format!("fits-{cores}")).await;
        scene
            .create_pool("MachineSet", "pool", 2, with_pre_terminate_hook())
            .await;
        for (index, machine) in scene.pool_machines("pool", 2).await.iter().enumerate() {
            let preferred = json!([{
                "weight": 100,
                "preference": {
                    "matchFields": [{"key": "metadata.name", "operator": "In", "values": [scene.node(machine)]}],
                },
            }]);
            let containers = json!([{"name": "app", "image": "app", "resources": {"requests": {"cpu": cores.to_string()}}}]);
            let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}});
            scene
                .deploy(
                    &format!("app{index}"),
                    1,
                    json!({"spec": {"containers": containers, "affinity": affinity}}),
                )
                .await;
        }
        let victim = scene
            .on_management("scale-down ms/pool --to 1 -o json")
            .await
            .exits(0)
            .json()["plan"]["victims"][0]
            .take();
        assert_eq!(
            (
                &victim["podsMoved"],
                victim["harms"][0]["kind"] == "HARM_KIND_STRANDED"
            ),
            (&json!(1), stranded)
        );

        let placed = eventually("the scheduler has judged the replacement", async || {
            let mut pods = scene.workload.list("Pod", "").await;
            pods.retain(|pod| {
                pod["spec"]["nodeName"] != victim["node"]
                    && condition(pod, "PodScheduled").is_object()
            });
            (pods.len() == 2).then(|| pods.iter().all(|pod| pod["spec"]["nodeName"].is_string()))
        });
        assert_eq!(placed.await, !stranded);
    };
    futures::future::join_all([(4, false), (5, true)].map(check)).await;
}
