//! A Cluster's teardown through the orchestrator, where no provider is at work. `tests/capa` has those where one is.

use offramp::ErrorReason;
use offramp::client::{InfraTeardownClient, Token};
use offramp::infra_teardown::v1::teardown_target::Target;
use offramp::infra_teardown::v1::{
    FindLeaksRequest, FoundCluster, GetInstanceStateRequest, Liveness, PlanTeardownRequest,
    TeardownOptions, TeardownRequest, TeardownTarget,
};
use offramp_kinds::records::{ClusterTeardown, TeardownPhase, TeardownStatus};
use offramp_tests::api_link::{ApiLink, Trouble};
use offramp_tests::aws::{Aws, Builder, Kind, Network, eks_cluster};
use offramp_tests::install::Offramp;

use crate::support::*;

/// A scene whose Cluster is an EKS cluster in the AWS simulator, and is labelled for teardown.
pub struct Eks {
    pub scene: Scene,
    pub aws: Aws,
    pub network: Network,
}

impl Eks {
    /// `identity` is the control plane's `identityRef`. `extras` adds resources to the VPC, and its result is returned.
    pub async fn new<T>(
        name: &str,
        identity: Value,
        extras: impl FnOnce(&mut Builder) -> T,
    ) -> (Self, T) {
        let scene = Scene::empty(Lab::shared(), name).await;
        let aws = Aws::start(20.0, 1).await;
        let (extras, network) = {
            let mut state = aws.state();
            let mut builder = state.network(CLUSTER, "fleet_prod", 2);
            (extras(&mut builder), builder.network)
        };
        eks_cluster::add_cluster(
            &scene,
            &network,
            identity,
            labelled(marks::TEARDOWN, "delete"),
        )
        .await;
        (
            Self {
                scene,
                aws,
                network,
            },
            extras,
        )
    }

    pub async fn offramp(&self, values: Value) -> Offramp {
        let mut offramp = self.install(values).await;
        offramp.start(&["infra-teardown", "orchestrator"]).await;
        offramp
    }

    pub async fn install(&self, values: Value) -> Offramp {
        let env = self
            .aws
            .environment()
            .map(|(name, value)| json!({"name": name, "value": value}));
        let service = json!({"infraTeardown": {"env": env, "capaNamespace": self.scene.name}});
        self.scene
            .install(offramp_tests::api::merged(service, &values))
            .await
    }

    pub async fn record(
        &self,
        what: &str,
        check: impl Fn(&TeardownStatus) -> bool,
    ) -> TeardownStatus {
        eventually(&format!("the teardown {what}"), async || {
            let record = self
                .scene
                .management
                .list("ClusterTeardown", "")
                .await
                .pop()?;
            serde_json::from_value::<ClusterTeardown>(record)
                .unwrap()
                .status
                .filter(&check)
        })
        .await
    }

    pub async fn recorded(&self) -> TeardownStatus {
        self.record("is recorded", |record| record.scope.is_some())
            .await
    }

    /// A client of infra-teardown whose token has the rights `verbs` for all Clusters.
    pub async fn caller(&self, offramp: &Offramp, verbs: &[&str]) -> InfraTeardownClient {
        let rules = json!([{"apiGroups": ["offramp.dev"], "resources": ["infra-teardown"], "verbs": verbs}]);
        self.scene.user("management", "caller", rules).await;
        let token = offramp_tests::token(&self.scene.management, "caller", &["offramp"]).await;
        InfraTeardownClient::new(offramp.connect_as("infra-teardown", Some(Token::Value(token))))
    }

    pub async fn has_finalizer(&self) -> bool {
        self.scene.management.get("Cluster", CLUSTER).await["metadata"]["finalizers"]
            .to_string()
            .contains(marks::FINALIZER)
    }
}

#[tokio::test]
async fn the_record_outlives_the_providers_object_and_no_other_identity_is_tried() {
    let (eks, (leaked, spared)) = Eks::new(
        "any-order",
        json!({"kind": "AWSClusterRoleIdentity", "name": "any-order-inner"}),
        |vpc| {
            (
                vpc.leaked_interface(),
                vpc.load_balancer(Kind::Classic, vpc.network.service_tags(), None),
            )
        },
    )
    .await;
    let kube = &eks.scene.management;
    kube.annotate(eks_cluster::KIND, CLUSTER, offramp_kinds::capa::GC, "false")
        .await;
    kube.create(
        "Secret",
        "keys",
        json!({"stringData": {"AccessKeyID": "static", "SecretAccessKey": "static-secret-key"}}),
    )
    .await;
    let allowed = json!({"list": ["any-order"]});
    let static_identity = json!({"spec": {"secretRef": "keys", "allowedNamespaces": allowed}});
    kube.create(
        "AWSClusterStaticIdentity",
        "any-order",
        static_identity.clone(),
    )
    .await;
    for (role, key, source) in [
        (
            "outer",
            "static",
            json!({"kind": "AWSClusterStaticIdentity", "name": "any-order"}),
        ),
        (
            "inner",
            "outer",
            json!({"kind": "AWSClusterRoleIdentity", "name": "any-order-outer"}),
        ),
    ] {
        let arn = format!("arn:aws:iam::111111111111:role/{role}");
        eks.aws
            .state()
            .roles
            .insert(arn.clone(), (key.to_owned(), format!("{role}-id")));
        let spec = json!({
            "roleARN": arn,
            "externalID": format!("{role}-id"),
            "sourceIdentityRef": source,
            "allowedNamespaces": allowed,
        });
        kube.create(
            "AWSClusterRoleIdentity",
            &format!("any-order-{role}"),
            json!({"spec": spec}),
        )
        .await;
    }
    let mut offramp = eks.offramp(json!({"logFilter": "trace"})).await;
    eks.recorded().await;

    // Everything goes at once, and the provider never gets to work.
    kube.delete("AWSClusterStaticIdentity", "any-order").await;
    kube.delete("Cluster", CLUSTER).await;
    kube.patch(
        eks_cluster::KIND,
        CLUSTER,
        json!({"metadata": {"finalizers": null}}),
    )
    .await;
    let blocked = |words: &'static str| {
        eks.record(words, move |record| {
            record.provider_gone_time.is_some()
                && record.blockers.iter().any(|it| it.message.contains(words))
        })
    };
    blocked("AWSClusterStaticIdentity any-order does not exist").await;
    kube.create(
        "AWSClusterStaticIdentity",
        "any-order",
        json!({"spec": {"secretRef": "keys", "allowedNamespaces": {"list": []}}}),
    )
    .await;
    blocked("does not allow the namespace any-order").await;
    let source = |kind, name| json!({"spec": {"sourceIdentityRef": {"kind": kind, "name": name}}});
    kube.patch(
        "AWSClusterRoleIdentity",
        "any-order-outer",
        source("AWSClusterRoleIdentity", "any-order-inner"),
    )
    .await;
    blocked("is its own source").await;
    assert!(eks.aws.state().changes.is_empty());

    kube.patch("AWSClusterStaticIdentity", "any-order", static_identity)
        .await;
    kube.patch(
        "AWSClusterRoleIdentity",
        "any-order-outer",
        source("AWSClusterStaticIdentity", "any-order"),
    )
    .await;
    kube.gone("Cluster", CLUSTER).await;
    let record = eks
        .record("is clean", |record| record.phase == TeardownPhase::Clean)
        .await;
    assert!(
        record
            .leftovers
            .iter()
            .any(|left| left.id == eks.network.vpc && left.evidence.contains("only on request"))
    );
    let state = eks.aws.state();
    assert!(!state.has(&leaked) && state.has(&spared) && state.has(&eks.network.vpc));
    assert!(
        state.changes.iter().all(|call| call.key == "inner") && !state.actions.contains_key("lab")
    );
    assert!(!offramp.process("infra-teardown").log().contains("-secret-"));
}

#[tokio::test]
async fn an_identity_admits_the_namespaces_that_the_provider_admits() {
    const KIND: &str = "AWSClusterStaticIdentity";
    const NAME: &str = "admitted";
    let (eks, ()) = Eks::new(NAME, json!({"kind": KIND, "name": NAME}), |_| {}).await;
    let kube = &eks.scene.management;
    let keys =
        json!({"stringData": {"AccessKeyID": "static", "SecretAccessKey": "static-secret-key"}});
    kube.create("Secret", "keys", keys).await;
    let mut offramp = eks.install(json!({})).await;
    offramp.start(&["infra-teardown"]).await;
    let client = eks.caller(&offramp, &["look"]).await;
    let request = PlanTeardownRequest {
        target: Some(TeardownTarget {
            target: Some(Target::Cluster(eks.scene.cluster())),
        }),
        ..PlanTeardownRequest::default()
    };
    let named = |name| json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    for (allowed, is_admitted) in [
        (json!({}), true),
        (json!({"selector": {}}), true),
        (
            json!({"list": [NAME], "selector": {"matchLabels": {}}}),
            true,
        ),
        (json!({"list": [], "selector": named(NAME)}), true),
        (Value::Null, false),
        (json!({"list": []}), false),
        (json!({"list": ["other"], "selector": {}}), false),
        (json!({"selector": named("other")}), false),
        (json!({"selector": {"matchLabels": {}}}), false),
        (json!({"selector": {"matchExpressions": []}}), false),
    ] {
        let identity = json!({"spec": {"secretRef": "keys", "allowedNamespaces": allowed}});
        kube.create(KIND, NAME, identity).await;
        let answer = client.plan_teardown(request.clone(), seconds(60)).await;
        let refusal = answer.err().map(|failure| failure.reason);
        let expected = (!is_admitted).then_some(ErrorReason::IdentityUnusable);
        assert_eq!(refusal, expected, "{allowed}");
        kube.delete(KIND, NAME).await;
    }
}

#[tokio::test]
async fn a_namesake_in_the_same_vpc_stops_everything_until_offramp_gives_up() {
    let (eks, _) = Eks::new("namesake", Value::Null, |vpc| vpc.leaked_interface()).await;
    let kube = &eks.scene.management;
    kube.create(
        "AWSCluster",
        CLUSTER,
        json!({"spec": {"network": {"vpc": {"id": eks.network.vpc}}}}),
    )
    .await;
    let _offramp = eks
        .offramp(orchestrator(
            json!({"extraArgs": ["--teardown-timeout=3s"]}),
        ))
        .await;
    eks.recorded().await;
    kube.delete("Cluster", CLUSTER).await;
    kube.patch(
        eks_cluster::KIND,
        CLUSTER,
        json!({"metadata": {"finalizers": null}}),
    )
    .await;

    kube.gone("Cluster", CLUSTER).await;
    let record = eks
        .record("gave up", |record| record.phase == TeardownPhase::GaveUp)
        .await;
    assert!(
        record.blockers[0]
            .message
            .contains("uses the same name and VPC")
            && record.leftovers.iter().any(|left| left.class == "Owned")
    );
    assert!(eks.aws.state().changes.is_empty());
    eks.scene.event("LeftoversRemain").await;
}

#[tokio::test]
async fn the_finalizer_comes_off_without_the_service_or_on_release() {
    let (eks, ()) = Eks::new("no-service", Value::Null, |_| {}).await;
    let offramp = eks.offramp(json!({})).await;
    eventually("the finalizer is on", async || eks.has_finalizer().await).await;
    drop(offramp);
    let mut without = eks
        .scene
        .install(json!({"infraTeardown": {"enabled": false}}))
        .await;
    without.start(&["orchestrator"]).await;
    eventually("the finalizer is off", async || !eks.has_finalizer().await).await;
    drop(without);

    let _offramp = eks.offramp(json!({})).await;
    eventually("the finalizer is on again", async || {
        eks.has_finalizer().await
    })
    .await;
    eks.scene
        .on_management("release --cluster prod")
        .await
        .exits(0);
    assert!(!eks.has_finalizer().await);
}

#[tokio::test]
async fn a_node_is_fenced_only_once_ec2_says_that_its_instance_is_stopped() {
    let (eks, instance) = Eks::new("fenced", Value::Null, |vpc| {
        vpc.instance(vpc.network.kubernetes_tags())
    })
    .await;
    let scene = &eks.scene;
    let opt_in = json!({"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {marks::FENCING: "true"}}});
    scene.management.patch("Cluster", CLUSTER, opt_in).await;
    let mut offramp = eks.offramp(json!({})).await;
    offramp.start(&["drain", "node-deletion"]).await;
    scene
        .create_machine(
            "old",
            json!({}),
            json!({"spec": {"providerID": format!("aws:///eu-west-1a/{instance}")}}),
        )
        .await;
    let node = scene.running("old").await;
    scene.database("db", json!({})).await;
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    let spare = scene.machine("spare").await;
    scene.power_off(&node).await;

    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    let set = |state: &str, reason: &str| {
        let mut aws = eks.aws.state();
        let resource = aws.edit(&instance);
        resource.label = reason.into();
        resource.state = state.into();
    };
    // A hibernated instance keeps its memory and may write again, so it is never fenced.
    set("stopped", "Client.UserInitiatedHibernate");
    stays(seconds(7), "the pod stays", async || {
        !is_deleting(&scene.workload.get("Pod", "db-0").await)
    })
    .await;

    set("stopped", "Client.UserInitiatedShutdown");
    let record = scene.finished("old").await;
    assert_eq!(
        (
            record.forced[0].method.as_str(),
            record.outcome(Step::VolumeWait)
        ),
        ("Fenced", Some(Outcome::Done))
    );
    scene.serving_on("db", &spare).await;
}

#[tokio::test]
async fn a_label_that_is_put_back_while_the_teardown_is_ending_starts_it_again() {
    let (eks, ()) = Eks::new("label-back", Value::Null, |_| ()).await;
    let kube = &eks.scene.management;
    kube.patch("Cluster", CLUSTER, labelled(marks::TEARDOWN, "plan"))
        .await;
    let link = ApiLink::to(&eks.scene.lab.management).await;
    let mut offramp = eks.install(json!({})).await;
    offramp.reach_management_through("orchestrator", link.port);
    offramp.start(&["infra-teardown", "orchestrator"]).await;
    eks.recorded().await;

    // The task's last write takes two seconds, and the label returns in the middle of it.
    link.trouble("offramp", Trouble::Latency(seconds(2)));
    kube.patch(
        "Cluster",
        CLUSTER,
        json!({"metadata": {"labels": {marks::TEARDOWN: null}}}),
    )
    .await;
    tokio::time::sleep(seconds(1)).await;
    kube.patch("Cluster", CLUSTER, labelled(marks::TEARDOWN, "delete"))
        .await;

    eventually("the Cluster has the finalizer", async || {
        eks.has_finalizer().await
    })
    .await;
    assert_eq!(eks.recorded().await.phase, TeardownPhase::Recording);
}

#[tokio::test]
async fn the_annotation_that_trusts_cluster_tags_frees_a_deletion_at_once() {
    let (eks, tagged) = Eks::new("trusting", Value::Null, |vpc| {
        vpc.add(Kind::Group, vpc.network.kubernetes_tags(), |_| {});
        vpc.instance(vpc.network.kubernetes_tags())
    })
    .await;
    let kube = &eks.scene.management;
    kube.annotate("Cluster", CLUSTER, marks::TERMINATE_INSTANCES, "true")
        .await;
    let _offramp = eks.offramp(json!({})).await;
    eks.recorded().await;
    kube.delete("Cluster", CLUSTER).await;
    kube.patch(
        eks_cluster::KIND,
        CLUSTER,
        json!({"metadata": {"finalizers": null}}),
    )
    .await;
    eks.record("names the opt-in", |record| {
        record.provider_gone_time.is_some()
            && record
                .blockers
                .iter()
                .any(|it| it.remedy.contains("opt in with trust-cluster-tags"))
    })
    .await;
    assert!(eks.aws.state().changes.is_empty());

    kube.annotate("Cluster", CLUSTER, marks::TRUST_CLUSTER_TAGS, "True")
        .await;
    kube.gone("Cluster", CLUSTER).await;
    assert!(!eks.aws.state().has(&tagged));
}

#[tokio::test]
async fn an_audit_calls_a_cluster_alive_while_the_management_cluster_has_it() {
    let (eks, ()) = Eks::new("audit", Value::Null, |_| {}).await;
    let earlier = eks.aws.state().network(CLUSTER, "fleet_prod", 1).network;
    let mut offramp = eks.install(json!({})).await;
    offramp.start(&["infra-teardown"]).await;

    let request = FindLeaksRequest {
        regions: vec![earlier.region.clone()],
        ..FindLeaksRequest::default()
    };
    // The orchestrator's right ends at the scene's namespace, and an audit shows the whole account.
    let client = InfraTeardownClient::new(offramp.connect("infra-teardown"));
    let refusal = client.find_leaks(request.clone(), seconds(60)).await;
    assert_eq!(refusal.unwrap_err().reason, ErrorReason::CallerNotAllowed);

    let client = eks.caller(&offramp, &["look"]).await;
    let answer = client
        .find_leaks(request.clone(), seconds(60))
        .await
        .unwrap();
    let liveness = |vpc: &str| {
        let is_in_vpc = |it: &&FoundCluster| it.scope.as_ref().unwrap().vpc_id == vpc;
        answer.clusters.iter().find(is_in_vpc).unwrap().liveness()
    };
    assert_eq!(liveness(&eks.network.vpc), Liveness::Alive);
    assert_eq!(liveness(&earlier.vpc), Liveness::Dead);

    // The CLI uses the kubeconfig's own rights, and needs no service. Other scenes have Clusters of this name too, so
    // it is limited to this namespace.
    let leaks = |user: &str| {
        let mut command = eks
            .scene
            .cli(user, "leaks --region eu-west-1 --namespaces audit");
        command.envs(eks.aws.environment());
        process::run(command)
    };
    leaks("management")
        .await
        .exits(3)
        .says("the management cluster has Cluster audit/prod");
    eks.scene.user("management", "nobody", json!([])).await;
    let blind = leaks("nobody")
        .await
        .exits(1)
        .says("no cluster is called dead");
    assert!(
        !blind.stdout.contains("offramp teardown"),
        "{}",
        blind.stdout
    );
}

#[tokio::test]
async fn trusting_cluster_tags_and_deleting_volumes_need_the_right_to_override() {
    let (eks, ()) = Eks::new("no-override", Value::Null, |_| {}).await;
    let mut offramp = eks.install(json!({})).await;
    offramp.start(&["infra-teardown"]).await;
    let client = eks.caller(&offramp, &["look", "act"]).await;
    let request = |trust_cluster_tags| TeardownRequest {
        target: Some(TeardownTarget {
            target: Some(Target::Cluster(eks.scene.cluster())),
        }),
        options: Some(TeardownOptions {
            trust_cluster_tags,
            ..TeardownOptions::default()
        }),
        ..TeardownRequest::default()
    };
    client.teardown(request(false), seconds(60)).await.unwrap();
    let by_policy = TeardownRequest {
        options: Some(TeardownOptions {
            delete_volumes: true,
            ..TeardownOptions::default()
        }),
        ..request(false)
    };
    let by_id = TeardownRequest {
        volume_ids: vec!["vol-00000001".into()],
        ..request(false)
    };
    for request in [request(true), by_policy, by_id] {
        let refusal = client.teardown(request, seconds(60)).await;
        assert_eq!(refusal.unwrap_err().reason, ErrorReason::CallerNotAllowed);
    }
}

#[tokio::test]
async fn ec2s_word_frees_the_volume_of_a_node_that_was_never_seen_dead() {
    let (eks, instance) = Eks::new("ec2-confirms", Value::Null, |vpc| {
        vpc.instance(vpc.network.kubernetes_tags())
    })
    .await;
    let scene = &eks.scene;
    let opt_in = labelled(marks::MODE, "manage");
    scene.management.patch("Cluster", CLUSTER, opt_in).await;
    let mut offramp = eks.offramp(json!({})).await;
    offramp.start(&["drain", "node-deletion"]).await;
    let timeouts = json!({"nodeDrainTimeoutSeconds": 2, "nodeVolumeDetachTimeoutSeconds": 2});
    let machine = json!({"spec": {"deletion": timeouts}});
    let in_ec2 = json!({"spec": {"providerID": format!("aws:///eu-west-1a/{instance}")}});
    scene.create_machine("old", machine, in_ec2).await;
    scene.running("old").await;
    scene.database("db", json!({})).await;
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    eks.aws.state().edit(&instance).state = "terminated".into();

    scene.remove("old").await;
    let record = scene.finished("old").await;
    let freed: Vec<_> = record.freed.iter().map(|it| it.kind.as_str()).collect();
    assert_eq!(freed, ["VolumeAttachment"], "{record:?}");
    assert!(!record.node_seen_dead);
}

#[tokio::test]
async fn the_deletion_protection_of_eks_is_named() {
    let (eks, _) = Eks::new("eks-protected", Value::Null, |vpc| {
        vpc.service_interface("Amazon EKS fleet_prod")
    })
    .await;
    eks.aws.state().protects_eks_clusters = true;
    let _offramp = eks.offramp(json!({})).await;
    eks.recorded().await;
    eks.scene.management.delete("Cluster", CLUSTER).await;
    eks.record("names the protection", |record| {
        record.blockers.iter().any(|it| {
            it.remedy
                .contains("--name fleet_prod --no-deletion-protection")
        })
    })
    .await;
}

#[tokio::test]
async fn a_stopped_spot_instance_that_can_hibernate_counts_as_hibernated() {
    use offramp::drain::v1::InstanceState::{Hibernated, Stopped};
    let (eks, instance) = Eks::new("spot-sleeps", Value::Null, |vpc| {
        vpc.instance(vpc.network.kubernetes_tags())
    })
    .await;
    let mut offramp = eks.install(json!({})).await;
    offramp.start(&["infra-teardown"]).await;
    let client = eks.caller(&offramp, &["look"]).await;
    for (flavour, expected) in [("", Stopped), ("hibernating", Hibernated)] {
        {
            let mut aws = eks.aws.state();
            let instance = aws.edit(&instance);
            // EC2 gives the same reason for both.
            instance.label = "Server.SpotInstanceShutdown".into();
            instance.state = "stopped".into();
            instance.flavour = flavour.into();
        }
        let request = GetInstanceStateRequest {
            cluster: Some(eks.scene.cluster()),
            provider_id: format!("aws:///eu-west-1a/{instance}"),
        };
        let answer = client
            .get_instance_state(request, seconds(60))
            .await
            .unwrap();
        assert_eq!(answer.proof.unwrap().state(), expected);
    }
}
