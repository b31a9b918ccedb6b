//! Teardowns of Clusters whose networks the real AWS provider has created in moto.
//!
//! Each scenario compares the account's whole inventory before and after, so it notices both a leak and a wrong
//! deletion.

use offramp_kinds::marks;
use offramp_kinds::records::TeardownPhase;
use offramp_tests::aws::volumes::{csi_tags, persistent_volume};
use offramp_tests::capa::CapaLab;
use offramp_tests::jaeger::Jaeger;
use offramp_tests::process::{self, Output};
use offramp_tests::{Scene, eventually, seconds, stays};
use serde_json::json;

use crate::cluster::{Cluster, Flavour, start_offramp};
use crate::in_lab;
use crate::leftovers::{add_group, users_network};

/// The access key that every program under test has.
const OFFRAMP_KEY: &str = "lab";
const DELETE: Option<&str> = Some("delete");

async fn scene(lab: &CapaLab) -> Scene {
    Scene::empty(lab.lab.clone(), "fleet").await
}

async fn cli(lab: &CapaLab, scene: &Scene, arguments: &str) -> Output {
    let mut command = scene.cli("management", arguments);
    command
        .env("AWS_ENDPOINT_URL", &lab.moto.url)
        .env("XDG_STATE_HOME", &scene.folder);
    process::run(command).await
}

/// Shows that the provider alone is stuck on a cluster's leftovers, and finishes once offramp runs. A neighbour has the
/// same leftovers and a name that starts with the cluster's, and must lose nothing.
async fn leftovers_hold_the_provider_until_offramp_removes_them(lab: &CapaLab, flavour: Flavour) {
    let scene = scene(lab).await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let mut offramp =
        start_offramp(lab, &scene, json!({"otlpEndpoint": jaeger.otlp_endpoint})).await;
    let neighbour = Cluster::create(lab, &scene, "prod-2", flavour, DELETE, json!({})).await;
    neighbour.leave_typical_things().await;
    let before = lab.moto.inventory().await;

    let cluster = Cluster::create(lab, &scene, "prod", flavour, DELETE, json!({})).await;
    cluster.leave_typical_things().await;
    cluster.recorded().await;
    offramp.process("orchestrator").kill();
    cluster.delete().await;
    lab.provider_fails("fleet/prod\"", "DependencyViolation")
        .await;
    stays(seconds(6), "the provider alone stays stuck", async || {
        cluster.kube.exists(cluster.kind, "prod").await
    })
    .await;
    assert!(lab.moto.inventory().await.contains(&cluster.vpc));

    offramp.process("orchestrator").restart();
    cluster.gone().await;
    assert_eq!(lab.moto.inventory().await, before);
    let record = cluster
        .record("is clean", |it| it.phase == TeardownPhase::Clean)
        .await;
    assert_eq!(cluster.warnings().await, [""; 0]);
    assert_eq!(neighbour.warnings().await, [""; 0]);
    let trace = offramp::trace::trace_id(&record.traceparent).unwrap();
    eventually("the trace shows the AWS calls", async || {
        let mut spans = jaeger.spans(&trace).await.into_iter();
        spans.any(|(service, span)| service == "offramp-infra-teardown" && span.contains(":Delete"))
    })
    .await;
}

#[tokio::test]
async fn an_aws_cluster_that_is_stuck_on_dependency_violation_goes_with_its_vpc() {
    in_lab(async |lab| {
        leftovers_hold_the_provider_until_offramp_removes_them(lab, Flavour::AwsCluster).await
    })
    .await;
}

#[tokio::test]
async fn an_eks_cluster_that_is_stuck_on_dependency_violation_goes_with_its_vpc() {
    in_lab(async |lab| {
        leftovers_hold_the_provider_until_offramp_removes_them(lab, Flavour::Eks).await
    })
    .await;
}

#[tokio::test]
async fn in_a_users_vpc_the_leftovers_go_and_what_others_made_or_use_stays() {
    in_lab(async |lab| {
        let scene = scene(lab).await;
        let _offramp = start_offramp(lab, &scene, json!({})).await;
        let network = users_network(&lab.moto).await;
        let mut users = lab.moto.inventory().await;
        let cluster =
            Cluster::create(lab, &scene, "prod", Flavour::AwsCluster, DELETE, network).await;

        let with_cluster = lab.moto.inventory().await;
        let own_group = cluster.add_group("own", "").await;
        let interface = cluster
            .add_interface("licence-server", "ManagedBy=terraform", &own_group)
            .await;
        let hand_tagged = format!("{} ManagedBy=terraform", cluster.kubernetes_tag());
        let balancer = cluster
            .add_balancer("own", &hand_tagged, "Type=network")
            .await;
        let serving = cluster.leave_balancer_for("172.31.0.7").await;
        users.extend(
            lab.moto
                .inventory()
                .await
                .difference(&with_cluster)
                .cloned(),
        );

        cluster
            .add_machine(json!({"networkInterfaces": [interface], "additionalSecurityGroups": [{"id": own_group}]}))
            .await;
        cluster.leave_ingress().await;
        cluster.leave_cni_interface().await;
        cluster.recorded().await;
        cluster.delete().await;
        cluster.gone().await;

        assert_eq!(lab.moto.inventory().await, users);
        let record = cluster
            .record("is clean", |it| it.phase == TeardownPhase::Clean)
            .await;
        for (id, why) in [
            (interface, "no maker's mark"),
            (balancer, "no maker's mark"),
            (serving, "its target 172.31.0.7"),
        ] {
            let kept = record.leftovers.iter().find(|it| it.id == id).unwrap();
            assert!(kept.evidence.contains(why), "{kept:?}");
        }
        // Both load balancers cost money. Only the idle one gets a command.
        scene.event("LeftoversRemain").await;
        assert_eq!(cluster.warnings().await.len(), 1);
        assert!(record.message.contains("--trust-cluster-tags`") && record.message.contains("No command for"), "{record:?}");
    })
    .await;
}

#[tokio::test]
async fn an_eks_cluster_whose_provider_sets_no_condition_is_swept_once_its_node_group_is_gone() {
    in_lab(async |lab| {
        let scene = scene(lab).await;
        let _offramp = start_offramp(lab, &scene, json!({})).await;
        let mut network = users_network(&lab.moto).await;
        let own_group = add_group(&lab.moto, network["vpc"]["id"].as_str().unwrap(), "own", "").await;
        // With this the provider owns no group, and so never reports a step of its deletion.
        network["securityGroupOverrides"] = json!({"node-eks-additional": own_group});
        let before = lab.moto.inventory().await;
        let cluster = Cluster::create(lab, &scene, "prod", Flavour::Eks, DELETE, network).await;
        cluster.leave_service().await;
        cluster.leave_cni_interface().await;
        let node_groups = format!("/clusters/{}/node-groups", cluster.kubernetes_name);
        let node_group = json!({
            "nodegroupName": "by-hand",
            "subnets": cluster.private_subnets,
            "nodeRole": "arn:aws:iam::123456789012:role/nodes",
        });
        lab.moto.call_eks("POST", &node_groups, node_group).await;
        cluster.recorded().await;

        cluster.delete().await;
        cluster.record("names the node group", |record| {
            record.blockers.iter().any(|it| it.message.contains("the node group by-hand"))
        })
        .await;
        cli(lab, &scene, "why cluster/prod").await.says(
            "aws eks delete-nodegroup --region eu-west-1 --cluster-name fleet_prod --nodegroup-name by-hand",
        );
        assert_eq!(lab.moto.changes_by(OFFRAMP_KEY), [""; 0]);

        lab.moto.call_eks("DELETE", &format!("{node_groups}/by-hand"), json!({})).await;
        cluster.gone().await;
        assert_eq!(lab.moto.inventory().await, before);
    })
    .await;
}

#[tokio::test]
async fn with_a_foreign_database_offramp_warns_early_names_it_and_unblocks_nothing() {
    in_lab(async |lab| {
        let scene = scene(lab).await;
        let before = lab.moto.inventory().await;
        let cluster = Cluster::create(lab, &scene, "prod", Flavour::Eks, DELETE, json!({})).await;
        // This holds the provider before it reaches the network, which is what keeps the database's routes.
        cluster.leave_cni_interface().await;
        let group = cluster.add_group("database", "").await;
        let database = cluster
            .add_interface("RDSNetworkInterface", "", &group)
            .await;
        let _offramp = start_offramp(lab, &scene, json!({})).await;
        assert_eq!(cluster.recorded().await.tenants[0].name, database);
        scene.event("ForeignTenants").await;

        cluster.delete().await;
        cluster
            .record("sweeps", |it| {
                it.phase == TeardownPhase::Sweeping && !it.blockers.is_empty()
            })
            .await;
        let chain = format!("← {database} ← RDS (foreign): delete or move the database");
        eventually("an Event has the chain", async || {
            cluster
                .warnings()
                .await
                .iter()
                .any(|it| it.contains(&chain))
        })
        .await;
        cli(lab, &scene, "why cluster/prod")
            .await
            .exits(0)
            .says(&chain);
        cli(lab, &scene, "teardown --cluster prod")
            .await
            .exits(3)
            .says("so as not to help the provider");
        stays(seconds(6), "nothing is changed", async || {
            lab.moto.changes_by(OFFRAMP_KEY).is_empty()
        })
        .await;

        lab.moto
            .call(
                "ec2",
                &format!("DeleteNetworkInterface&NetworkInterfaceId={database}"),
            )
            .await;
        lab.moto
            .call("ec2", &format!("DeleteSecurityGroup&GroupId={group}"))
            .await;
        cluster.gone().await;
        assert_eq!(lab.moto.inventory().await, before);
    })
    .await;
}

#[tokio::test]
async fn planning_deletes_nothing_and_an_audit_finds_the_vpc_once_its_cluster_is_forced_away() {
    in_lab(async |lab| {
        let scene = scene(lab).await;
        let _offramp = start_offramp(lab, &scene, json!({})).await;
        let before = lab.moto.inventory().await;
        let cluster =
            Cluster::create(lab, &scene, "prod", Flavour::Eks, Some("plan"), json!({})).await;
        cluster.leave_typical_things().await;
        cluster.recorded().await;
        cli(lab, &scene, "leaks --region eu-west-1")
            .await
            .exits(0)
            .says("alive");
        assert_eq!(
            cli(lab, &scene, "status -o json").await.json()["clusters"][0]["teardown"],
            "plan"
        );

        cluster.delete().await;
        lab.provider_fails("fleet/prod\"", "DependencyViolation")
            .await;
        cluster
            .record("lists the leftovers", |it| !it.leftovers.is_empty())
            .await;
        let finalizers =
            cluster.kube.get("Cluster", "prod").await["metadata"]["finalizers"].to_string();
        assert!(!finalizers.contains(marks::FINALIZER));
        assert_eq!(lab.moto.changes_by(OFFRAMP_KEY), [""; 0]);

        // This is how most VPCs leak: somebody tires of waiting.
        cluster
            .kube
            .patch(
                cluster.kind,
                "prod",
                json!({"metadata": {"finalizers": null}}),
            )
            .await;
        cluster.gone().await;
        let record = cluster
            .record("has ended", |it| it.phase == TeardownPhase::Released)
            .await;
        assert!(
            record
                .message
                .contains(&format!("teardown --vpc {}", cluster.vpc)),
            "{record:?}"
        );
        let audit = cli(lab, &scene, "leaks --region eu-west-1")
            .await
            .exits(3)
            .says("$ NatGateway");
        let mut lines = audit.stdout.lines();
        let preview = lines
            .find_map(|line| line.trim().strip_prefix("kubectl offramp "))
            .unwrap();
        cli(lab, &scene, &format!("{preview} --yes --poll-interval 1s"))
            .await
            .exits(0);
        assert_eq!(lab.moto.inventory().await, before);
        cli(lab, &scene, "leaks --region eu-west-1").await.exits(0);
    })
    .await;
}

#[tokio::test]
async fn with_the_opt_in_volumes_go_by_their_reclaim_policy() {
    const HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/lab";
    in_lab(async |lab| {
        let scene = scene(lab).await;
        let mut offramp = start_offramp(lab, &scene, json!({})).await;
        offramp.start(&["drain"]).await;
        let mut expected = lab.moto.inventory().await;
        let cluster = Cluster::create(lab, &scene, "prod", Flavour::Eks, DELETE, json!({})).await;
        cluster
            .kube
            .annotate("Cluster", "prod", marks::DELETE_VOLUMES, "true")
            .await;
        let mut retained = String::new();
        for (name, policy) in [("a", "Delete"), ("b", "Delete"), ("c", "Retain")] {
            let marks = csi_tags(&cluster.kubernetes_name, name);
            retained = lab
                .moto
                .create(
                    "CreateVolume&AvailabilityZone=eu-west-1a&Size=20",
                    "volumeId",
                    &marks,
                )
                .await;
            scene
                .workload
                .create(
                    "PersistentVolume",
                    name,
                    persistent_volume(&retained, policy),
                )
                .await;
        }
        // moto deletes an EKS cluster at once. This stands for the minutes that workers take to go.
        cluster.add_machine(json!({})).await;
        cluster.kube.annotate("Machine", "prod", HOOK, "").await;
        cluster.recorded().await;
        tokio::join!(cluster.delete(), async {
            cluster
                .record("notes the volumes", |it| it.volumes.is_some())
                .await;
            cluster
                .kube
                .annotate("Machine", "prod", HOOK, serde_json::Value::Null)
                .await;
        });
        cluster.gone().await;

        expected.insert(retained.clone());
        assert_eq!(lab.moto.inventory().await, expected);
        let record = cluster
            .record("is clean", |it| it.phase == TeardownPhase::Clean)
            .await;
        assert!(
            record.message.contains("Retain")
                && record
                    .message
                    .contains(&format!("--delete-volume {retained}`")),
            "{record:?}"
        );
        assert_eq!(
            scene.event("LeftoversRemain").await["message"],
            record.message
        );
    })
    .await;
}

#[tokio::test]
async fn a_cluster_that_hangs_without_the_label_is_offered_it_and_its_record_is_true() {
    in_lab(async |lab| {
        let scene = scene(lab).await;
        let _offramp = start_offramp(lab, &scene, json!({})).await;
        let before = lab.moto.inventory().await;
        let cluster =
            Cluster::create(lab, &scene, "prod", Flavour::AwsCluster, None, json!({})).await;
        cluster.leave_cni_interface().await;
        cluster.delete().await;
        let label = "kubectl label cluster prod -n fleet --overwrite offramp.dev/teardown=delete";
        eventually("why quotes the provider", async || {
            let why = cli(lab, &scene, "why cluster/prod").await.stdout;
            why.contains("DependencyViolation") && why.contains(label)
        })
        .await;
        cli(lab, &scene, "status").await.says(label);

        scene.shell("management", label).await.exits(0);
        cluster.gone().await;
        let record = cluster
            .record("has ended", |it| it.completion_time.is_some())
            .await;
        assert_eq!(lab.moto.inventory().await, before);
        assert!(
            record.phase == TeardownPhase::Clean
                && record.leftovers.is_empty()
                && record.blockers.is_empty(),
            "{record:?}"
        );
    })
    .await;
}
