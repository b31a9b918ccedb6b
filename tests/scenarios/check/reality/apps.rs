//! Generated workloads, each with a shape, a quirk and a budget.

use fastrand::Rng;
use offramp_tests::api::{self, merged};
use offramp_tests::{install_crd, provider_crd};

use crate::support::*;

const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
/// A custom resource above a ReplicaSet, as an Argo Rollout is.
pub const ROLLOUT: &str = "LabRollout";
/// A custom resource whose operator makes pods itself.
const DATABASE: &str = "LabDatabase";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Deployment,
    Recreate,
    StatefulSet,
    /// A StatefulSet of one pod, on a volume.
    Database,
    Job,
    Rollout,
    Operated,
    /// Pods of low priority that only keep room free.
    Placeholder,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    None,
    Placement,
    HighPriority,
    Crashes,
    ToleratesCordon,
    SetsNodeName,
    FinishedTwin,
    GatedTwin,
}

#[derive(Clone, Debug)]
pub struct App {
    pub name: String,
    pub shape: Shape,
    pub quirk: Quirk,
    pub replicas: usize,
    /// Its budgets' names and specs.
    pub budgets: Vec<(String, Value)>,
    /// How many things that can hold a drain it was given. Each may need a remedy of its own.
    pub faults: usize,
}

impl App {
    pub fn must_run_once(&self) -> bool {
        matches!(
            self.shape,
            Shape::Recreate | Shape::Database | Shape::Operated
        )
    }

    /// An operator that guards its pod with `minAvailable` moves it on a cordon. No other does.
    pub fn has_working_operator(&self) -> bool {
        let guards = |(_, spec): &(String, Value)| spec["minAvailable"] == 1;
        self.shape == Shape::Operated && self.budgets.iter().all(guards)
    }
}

pub fn pick<T: Clone>(random: &mut Rng, weighted: &[(usize, T)]) -> T {
    let tickets = weighted
        .iter()
        .flat_map(|(weight, it)| std::iter::repeat_n(it, *weight));
    random.choice(tickets.collect::<Vec<_>>()).unwrap().clone()
}

/// What generated workloads need of the whole cluster.
pub async fn prepare(lab: &Lab) {
    let kube = lab.workload.connect("").await;
    let mut rollout = provider_crd(ROLLOUT, "Namespaced");
    rollout["spec"]["versions"][0]["subresources"] = json!({
        "scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"},
    });
    install_crd(&kube, &rollout).await;
    install_crd(&kube, &provider_crd(DATABASE, "Namespaced")).await;
    for (name, value) in [("placeholder", -10), ("important", 1000)] {
        kube.create("PriorityClass", name, json!({"value": value}))
            .await;
    }
}

pub async fn add(scene: &Scene, index: usize, nodes: &[String], random: &mut Rng) -> App {
    use Shape::*;
    let shapes = [
        (12, Deployment),
        (2, Recreate),
        (2, StatefulSet),
        (2, Database),
        (2, Job),
        (2, Rollout),
        (1, Operated),
        (2, Placeholder),
    ];
    let shape = pick(random, &shapes);
    let quirks = [
        (10, Quirk::None),
        (9, Quirk::Placement),
        (2, Quirk::HighPriority),
        (1, Quirk::Crashes),
        (1, Quirk::ToleratesCordon),
        (1, Quirk::SetsNodeName),
        (2, Quirk::FinishedTwin),
        (1, Quirk::GatedTwin),
    ];
    let mut app = App {
        name: format!("app{index}"),
        shape,
        quirk: match shape {
            Deployment | Rollout => pick(random, &quirks),
            _ => Quirk::None,
        },
        replicas: match shape {
            Recreate | Database | Operated => 1,
            StatefulSet => 3,
            Job | Placeholder => random.usize(1..3),
            Deployment | Rollout => random.usize(1..5),
        },
        budgets: Vec::new(),
        faults: 0,
    };
    let pod = pod_of(scene, &app, index, nodes, random).await;
    create(scene, &app, pod, random).await;
    let twin = match app.quirk {
        Quirk::FinishedTwin => merged(
            annotated(sim::FINISHED, ""),
            &json!({"spec": {"restartPolicy": "Never"}}),
        ),
        Quirk::GatedTwin => json!({"spec": {"schedulingGates": [{"name": "lab.test/later"}]}}),
        _ => Value::Null,
    };
    if !twin.is_null() {
        let pod = merged(scene.template(&app.name, &json!({})), &twin);
        let name = format!("{}-twin", app.name);
        scene.workload.create("Pod", &name, pod).await;
    }
    let holds = [Quirk::Crashes, Quirk::ToleratesCordon, Quirk::SetsNodeName];
    app.faults = usize::from(holds.contains(&app.quirk));
    choose_budgets(&mut app, random);
    app
}

async fn pod_of(
    scene: &Scene,
    app: &App,
    index: usize,
    nodes: &[String],
    random: &mut Rng,
) -> Value {
    let spec = |spec: Value| json!({"spec": spec});
    let cores = match app.shape {
        Shape::Placeholder => "3",
        // No scheduler checks that such a pod fits.
        _ if app.quirk == Quirk::SetsNodeName => "100m",
        _ => pick(random, &[(3, "500m"), (4, "1"), (2, "2"), (1, "3")]),
    };
    let mut pod = requesting_cores(cores);
    let more = match (app.shape, app.quirk) {
        (Shape::Placeholder, _) => spec(json!({"priorityClassName": "placeholder"})),
        (Shape::Job, _) => spec(json!({"restartPolicy": "Never"})),
        (Shape::Database | Shape::Recreate, _) => {
            let in_zone = json!({"key": ZONE, "operator": "In", "values": [pick(random, &[(3, "a"), (1, "b")])]});
            let required = json!({"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]});
            let volume = spec(json!({"nodeAffinity": {"required": required}}));
            scene.volume(&app.name, volume).await
        }
        (_, Quirk::HighPriority) => spec(json!({"priorityClassName": "important"})),
        (_, Quirk::Crashes) => annotated(sim::CRASHING, ""),
        (_, Quirk::ToleratesCordon) => spec(json!({"tolerations": [{"operator": "Exists"}]})),
        (_, Quirk::SetsNodeName) => spec(json!({"nodeName": random.choice(nodes)})),
        (_, Quirk::Placement) => placement(&app.name, index, &mut pod, random),
        _ => json!({}),
    };
    merged(pod, &more)
}

fn placement(app: &str, index: usize, pod: &mut Value, random: &mut Rng) -> Value {
    let term = |app: &str, key| json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key});
    let rule = "requiredDuringSchedulingIgnoredDuringExecution";
    let required = |kind: &str, term| json!({"spec": {"affinity": {kind: {rule: [term]}}}});
    let key = [HOST, ZONE][random.usize(..2)];
    match random.u8(..8) {
        0 => required("podAntiAffinity", term(app, HOST)),
        1 if index > 0 => required("podAntiAffinity", term("app0", HOST)),
        2 if index > 0 => required("podAffinity", term("app0", key)),
        3 | 4 => {
            let policy = ["Honor", "Ignore"][random.usize(..2)];
            let spread = json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": policy});
            json!({"spec": {"topologySpreadConstraints": [merged(term(app, key), &spread)]}})
        }
        5 => {
            pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
            json!({})
        }
        6 => json!({"spec": {"nodeSelector": {ZONE: "a"}}}),
        _ => json!({"spec": {"tolerations": [{"key": "special", "operator": "Exists"}]}}),
    }
}

async fn create(scene: &Scene, app: &App, pod: Value, random: &mut Rng) {
    let (name, replicas) = (&app.name, json!({"replicas": app.replicas}));
    let owned_by = async |kind: &str| {
        let owner = scene
            .workload
            .create(kind, name, json!({"spec": replicas}))
            .await;
        let owner = json!({
            "apiVersion": api::resource(kind).api_version, "kind": kind, "name": name,
            "uid": owner["metadata"]["uid"], "controller": true,
        });
        json!({"metadata": {"ownerReferences": [owner]}})
    };
    let (kind, spec) = match app.shape {
        Shape::Deployment | Shape::Placeholder => ("Deployment", replicas.clone()),
        Shape::Recreate => (
            "Deployment",
            json!({"replicas": 1, "strategy": {"type": "Recreate"}}),
        ),
        Shape::StatefulSet | Shape::Database => (
            "StatefulSet",
            merged(
                replicas.clone(),
                &json!({"podManagementPolicy": "Parallel"}),
            ),
        ),
        Shape::Job => {
            let retries = pick(random, &[(1, 0), (2, 6)]);
            (
                "Job",
                json!({"selector": null, "parallelism": app.replicas, "backoffLimit": retries}),
            )
        }
        Shape::Rollout => {
            let labels = json!({"app": name, "rollouts-pod-template-hash": "5c7f9"});
            let pod = merged(pod, &json!({"metadata": {"labels": labels}}));
            let spec = json!({"selector": {"matchLabels": labels}, "template": scene.template(name, &pod)});
            let set = json!({"spec": merged(spec, &replicas)});
            let set = merged(set, &owned_by(ROLLOUT).await);
            let name = format!("{name}-5c7f9");
            scene.workload.create("ReplicaSet", &name, set).await;
            return;
        }
        Shape::Operated => {
            let pod = merged(scene.template(name, &pod), &owned_by(DATABASE).await);
            let name = format!("{name}-1");
            scene.workload.create("Pod", &name, pod).await;
            return;
        }
    };
    scene.create_workload(kind, name, spec, pod).await;
}

fn choose_budgets(app: &mut App, random: &mut Rng) {
    let (most, fewest) = (
        |limit: Value| json!({"maxUnavailable": limit}),
        |limit: Value| json!({"minAvailable": limit}),
    );
    let choices = match app.shape {
        Shape::Placeholder => vec![(1, vec![])],
        Shape::Job => vec![
            (4, vec![]),
            (1, vec![most(json!(1))]),
            (1, vec![fewest(json!(1))]),
        ],
        Shape::Operated => vec![(2, vec![fewest(json!(1))]), (1, vec![most(json!(1))])],
        _ => vec![
            (8, vec![]),
            (14, vec![most(json!(1))]),
            (2, vec![most(json!("25%"))]),
            (3, vec![fewest(json!("50%"))]),
            (5, vec![fewest(json!(1))]),
            (1, vec![most(json!(0))]),
            (1, vec![fewest(json!("100%"))]),
            (1, vec![most(json!(1)), fewest(json!("50%"))]),
        ],
    };
    let specs = pick(random, &choices);
    app.faults += specs.len().min(1);
    let selector = json!({"selector": {"matchLabels": {"app": app.name}}});
    let named = |(index, spec)| {
        let name = format!("{}-{index}", app.name);
        (name, merged(spec, &selector))
    };
    app.budgets = specs.into_iter().enumerate().map(named).collect();
}

/// Puts the first two workloads that have no budget under one.
pub fn share_a_budget(apps: &mut [App], random: &mut Rng) {
    let can_share = |it: &&mut App| it.budgets.is_empty() && it.shape != Shape::Placeholder;
    let sharing: Vec<_> = apps.iter_mut().filter(can_share).take(2).collect();
    let names: Vec<_> = sharing.iter().map(|it| it.name.clone()).collect();
    let all: usize = sharing.iter().map(|it| it.replicas).sum();
    let selector = json!({"selector": {"matchExpressions": [{"key": "app", "operator": "In", "values": names}]}});
    let limits = [
        (3, json!({"maxUnavailable": 1})),
        (1, json!({"minAvailable": all})),
    ];
    let spec = merged(pick(random, &limits), &selector);
    for app in sharing {
        app.budgets.push(("shared".to_owned(), spec.clone()));
        app.faults += 1;
    }
}
