//! A Cluster's volumes, and what its teardown says about the bill.

use std::collections::BTreeSet;

use offramp::infra_teardown::v1::teardown_target::Target;
use offramp::infra_teardown::v1::{TeardownOptions, TeardownRequest, TeardownTarget};
use offramp_kinds::records::{NotedVolumes, TeardownPhase, TeardownStatus};
use offramp_tests::aws::volumes::persistent_volume;
use offramp_tests::aws::{Kind, eks_cluster};

use crate::support::*;
use crate::teardown_cluster::Eks;

impl Eks {
    /// The provider finishes, having deleted nothing.
    async fn let_provider_go(&self) {
        let finalizers = json!({"metadata": {"finalizers": null}});
        self.scene
            .management
            .patch(eks_cluster::KIND, CLUSTER, finalizers)
            .await;
    }

    async fn ended(&self) -> TeardownStatus {
        self.record("has ended", |it| it.completion_time.is_some())
            .await
    }

    /// So that only what a test adds costs money.
    fn remove_network(&self) {
        self.aws
            .state()
            .resources
            .retain(|_, it| it.kind == Kind::Volume);
    }
}

#[tokio::test]
async fn without_the_opt_in_volumes_are_shown_as_left_with_a_command_that_works() {
    const NAMES: [&str; 3] = ["left-a", "left-b", "left-c"];
    let (eks, volumes) = Eks::new("volumes-left", Value::Null, |vpc| {
        NAMES.map(|name| vpc.csi_volume(name))
    })
    .await;
    for (name, id) in NAMES.iter().zip(&volumes) {
        eks.scene
            .workload
            .create("PersistentVolume", name, persistent_volume(id, "Delete"))
            .await;
    }
    let mut offramp = eks.offramp(json!({})).await;
    offramp.start(&["drain"]).await;
    assert_eq!(eks.recorded().await.volumes, None);
    eks.scene.management.delete("Cluster", CLUSTER).await;
    eks.record("notes the volumes", |it| it.volumes.is_some())
        .await;
    eks.remove_network();
    eks.let_provider_go().await;

    let record = eks.ended().await;
    assert_eq!(
        (record.phase, record.billed_count),
        (TeardownPhase::Clean, Some(3))
    );
    assert!(
        record.leftovers[0]
            .evidence
            .contains("the opt-in delete-volumes"),
        "{record:?}"
    );
    assert!(
        record
            .message
            .starts_with("AWS still charges for 3 resources"),
        "{record:?}"
    );
    assert_eq!(
        eks.scene.event("LeftoversRemain").await["message"],
        record.message
    );
    let (_, command, _) = offramp::text::split_at_command(&record.message).unwrap();
    eks.scene
        .on_management("why cluster/prod")
        .await
        .says(command);
    assert!(eks.aws.state().changes.is_empty());

    let arguments = command.strip_prefix("kubectl offramp teardown ").unwrap();
    process::run(
        eks.aws
            .teardown(&eks.scene.folder, &format!("{arguments} --yes")),
    )
    .await
    .exits(0);
    assert_eq!(eks.aws.state().live().count(), 0);
}

#[tokio::test]
async fn the_last_reading_decides_and_outlasts_the_api_and_a_restart() {
    const NAMES: [&str; 2] = ["goes", "saved-late"];
    let (eks, volumes) = Eks::new("volumes-go", Value::Null, |vpc| {
        NAMES.map(|name| vpc.csi_volume(name))
    })
    .await;
    eks.aws
        .state()
        .within(&eks.network)
        .service_interface("Amazon EKS fleet_prod");
    let Scene {
        management,
        workload,
        ..
    } = &eks.scene;
    for (name, id) in NAMES.iter().zip(&volumes) {
        workload
            .create("PersistentVolume", name, persistent_volume(id, "Delete"))
            .await;
    }
    management
        .annotate("Cluster", CLUSTER, marks::DELETE_VOLUMES, "true")
        .await;
    let mut offramp = eks.offramp(json!({})).await;
    offramp.start(&["drain"]).await;
    eks.recorded().await;
    management.delete("Cluster", CLUSTER).await;
    eks.record("notes the volumes", |it| it.volumes.is_some())
        .await;
    workload
        .patch(
            "PersistentVolume",
            NAMES[1],
            json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
        )
        .await;
    eks.record("notes the change", |it| {
        it.volumes
            .iter()
            .any(|it| it.retain.contains_key(&volumes[1]))
    })
    .await;
    assert!(eks.aws.state().changes.is_empty());

    offramp.process("drain").kill();
    offramp.process("orchestrator").restart();
    eks.remove_network();
    eks.let_provider_go().await;
    let record = eks.ended().await;
    assert_eq!(volumes.map(|id| eks.aws.state().has(&id)), [false, true]);
    assert!(
        record.message.contains("the reclaim policy was Retain"),
        "{record:?}"
    );
}

#[tokio::test]
async fn with_no_reading_every_volume_is_kept() {
    let (eks, volume) = Eks::new("volumes-unread", Value::Null, |vpc| {
        vpc.csi_volume("unread")
    })
    .await;
    let Scene {
        management,
        workload,
        ..
    } = &eks.scene;
    workload
        .create(
            "PersistentVolume",
            "unread",
            persistent_volume(&volume, "Delete"),
        )
        .await;
    management
        .annotate("Cluster", CLUSTER, marks::DELETE_VOLUMES, "true")
        .await;
    management.delete("Secret", "prod-kubeconfig").await;
    let mut offramp = eks.offramp(json!({})).await;
    offramp.start(&["drain"]).await;
    eks.recorded().await;
    management.delete("Cluster", CLUSTER).await;
    eks.record("says why", |record| {
        record
            .conditions
            .iter()
            .any(|it| it.type_ == "VolumesRead" && it.message.contains("kubeconfig"))
    })
    .await;
    eks.remove_network();
    eks.let_provider_go().await;
    let record = eks.ended().await;
    assert!(
        eks.aws.state().has(&volume)
            && record.leftovers[0]
                .evidence
                .contains("notes no reclaim policy"),
        "{record:?}"
    );
}

/// Each seed has new volumes, a new record of them, and a load balancer that serves another cluster.
/// `OFFRAMP_ACCOUNTS` sets the number of seeds.
#[tokio::test]
async fn of_generated_volumes_exactly_those_go_that_are_the_clusters_and_not_retained() {
    let (eks, ()) = Eks::new("volumes-generated", Value::Null, |_| {}).await;
    let kube = &eks.scene.management;
    let mut offramp = eks.offramp(json!({})).await;
    eks.recorded().await;
    eventually("the finalizer is on", async || eks.has_finalizer().await).await;
    offramp.process("orchestrator").kill();
    kube.delete("Cluster", CLUSTER).await;
    eks.let_provider_go().await;
    kube.gone(eks_cluster::KIND, CLUSTER).await;
    let record = kube.list("ClusterTeardown", "").await.remove(0);
    let client = eks.caller(&offramp, &["look", "act", "override"]).await;
    let network = eks.aws.state().resources.clone();

    for seed in 0..std::env::var("OFFRAMP_ACCOUNTS").map_or(30, |count| count.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let volumes: Vec<_> = {
            let mut state = eks.aws.state();
            state.resources = network.clone();
            state.resources.remove(&eks.network.node_security_group);
            state.changes.clear();
            state.fault_rate = 0.05;
            if random.bool() {
                let mut namesake = state.network(CLUSTER, "fleet_prod", 1);
                namesake.instance(namesake.network.kubernetes_tags());
            }
            let mut vpc = state.within(&eks.network);
            let balancer = vpc.load_balancer(Kind::Balancer, vpc.network.service_tags(), None);
            let theirs = vpc.instance(offramp_tests::aws::tags(
                "kubernetes.io/cluster/other=owned",
            ));
            vpc.register(&balancer, &theirs, "healthy");
            (0..8).map(|_| vpc.random_volume(&mut random)).collect()
        };
        let mut noted = NotedVolumes::default();
        for volume in &volumes {
            let Some((name, policy)) = &volume.persistent_volume else {
                continue;
            };
            let notes = if *policy == "Delete" {
                &mut noted.delete
            } else {
                &mut noted.retain
            };
            notes.insert(volume.id.clone(), name.clone());
            noted.count += 1;
        }
        for notes in [Value::Null, json!(noted)] {
            let patch = json!({"status": {"volumes": notes}});
            kube.try_patch_status("ClusterTeardown", offramp_tests::api::name(&record), patch)
                .await
                .unwrap();
        }
        let options = TeardownOptions {
            delete_volumes: seed % 5 > 0,
            trust_cluster_tags: random.bool(),
            ..TeardownOptions::default()
        };
        let mut request = TeardownRequest {
            target: Some(TeardownTarget {
                target: Some(Target::Cluster(eks.scene.cluster())),
            }),
            options: Some(options),
            ..TeardownRequest::default()
        };
        for call in 0.. {
            let answer = client
                .teardown(request.clone(), seconds(60))
                .await
                .unwrap_or_default();
            if answer.done {
                // No command is offered for what is another's.
                let cleanups = answer.plan.unwrap().cleanups;
                let offered = cleanups
                    .iter()
                    .filter(|it| !it.command.is_empty())
                    .flat_map(|it| &it.resource_ids);
                let offered: Vec<_> = offered.collect();
                assert!(
                    volumes
                        .iter()
                        .all(|it| !it.is_adopted || !offered.contains(&&it.id)),
                    "seed {seed}: {cleanups:?}"
                );
                break;
            }
            assert!(call < 10, "seed {seed}: {answer:?}");
            request.links = answer.plan.unwrap_or_default().links;
        }
        let expected = volumes
            .iter()
            .filter(|it| it.may_go && options.delete_volumes);
        let state = eks.aws.state();
        let touched: BTreeSet<_> = state.changes.iter().map(|it| &it.target).collect();
        assert_eq!(touched, expected.map(|it| &it.id).collect(), "seed {seed}");
        assert!(touched.iter().all(|id| !state.has(id)), "seed {seed}");
    }
}
