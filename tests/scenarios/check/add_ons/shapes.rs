//! Common add-ons as their makers ship them, reduced to what bears on a drain.

use offramp_tests::api::merged;

use crate::support::*;

const CLUSTER_CRITICAL: &str = "system-cluster-critical";
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";
/// The labels by which a namespace asks for Istio's sidecars and for the load balancer's readiness gates.
pub const OPT_INS: [&str; 2] = ["istio-injection", "elbv2.k8s.aws/pod-readiness-gate-inject"];

#[derive(Default)]
pub struct AddOn {
    /// Also its namespace.
    pub name: &'static str,
    pub workloads: Vec<Workload>,
    pub webhooks: Vec<Webhook>,
    /// While it is down, an application's pods cannot be created.
    pub guards_pods: bool,
    /// The workload that can hold a drain, and the blocker's reason.
    pub holds: Option<(&'static str, &'static str)>,
}

pub struct Workload {
    pub kind: &'static str,
    pub name: &'static str,
    pub spec: Value,
    pub pod_spec: Value,
    pub budget: Option<Value>,
    pub autoscaler: Option<Value>,
    pub serves_webhooks: bool,
}

pub struct Webhook {
    pub kind: &'static str,
    pub fields: Value,
}

pub fn all() -> Vec<AddOn> {
    vec![
        coredns(),
        metrics_server(),
        ingress_nginx(),
        cert_manager(),
        istiod(),
        istiod_with_its_budget(),
        kyverno(),
        calico(),
        ebs_csi_driver(),
        aws_load_balancer_controller(),
        gatekeeper(),
    ]
}

fn add_on<const N: usize>(name: &'static str, workloads: [Workload; N]) -> AddOn {
    AddOn {
        name,
        workloads: workloads.into(),
        ..AddOn::default()
    }
}

/// As kubeadm installs it.
fn coredns() -> AddOn {
    let server = deployment("coredns", 2)
        .rolling(json!({"maxUnavailable": 1}))
        .requests("100m", "70Mi");
    add_on(
        "coredns",
        [server
            .priority(CLUSTER_CRITICAL)
            .tolerates_control_plane()
            .prefers_to_spread()],
    )
}

fn metrics_server() -> AddOn {
    let server = deployment("metrics-server", 1)
        .rolling(json!({"maxUnavailable": 0}))
        .requests("100m", "200Mi");
    add_on(
        "metrics-server",
        [server.priority(CLUSTER_CRITICAL).empty_dir()],
    )
}

fn ingress_nginx() -> AddOn {
    let controller = deployment("controller", 1)
        .rolling(json!({"maxUnavailable": 1}))
        .requests("100m", "90Mi");
    let controller = controller.pod(json!({"terminationGracePeriodSeconds": 300}));
    AddOn {
        webhooks: vec![validating("Fail", &["networking.k8s.io"], &["ingresses"])],
        ..add_on("ingress-nginx", [controller.serving()])
    }
}

fn cert_manager() -> AddOn {
    let workloads = [
        deployment("controller", 1),
        deployment("cainjector", 1),
        deployment("webhook", 1).serving(),
    ];
    AddOn {
        webhooks: vec![
            validating(
                "Fail",
                &["cert-manager.io", "acme.cert-manager.io"],
                &["*/*"],
            ),
            mutating("Fail", &["cert-manager.io"], &["certificaterequests"]),
        ],
        ..add_on("cert-manager", workloads)
    }
}

fn istiod() -> AddOn {
    let mut pilot =
        deployment("istiod", 1).rolling(json!({"maxSurge": "100%", "maxUnavailable": "25%"}));
    pilot.autoscaler = Some(json!({"minReplicas": 1, "maxReplicas": 5}));
    let in_memory =
        json!({"volumes": [{"name": "certificates", "emptyDir": {"medium": "Memory"}}]});
    let injector = mutating("Fail", &[""], &["pods"]).namespaces(OPT_INS[0], "In", &["enabled"]);
    AddOn {
        webhooks: vec![
            injector.objects("sidecar.istio.io/inject", "NotIn", &["false"]),
            validating(
                "Fail",
                &["networking.istio.io", "security.istio.io"],
                &["*"],
            ),
        ],
        guards_pods: true,
        ..add_on(
            "istiod",
            [pilot.requests("500m", "2Gi").pod(in_memory).serving()],
        )
    }
}

/// Older charts give even a single replica a budget.
fn istiod_with_its_budget() -> AddOn {
    let mut add_on = istiod();
    add_on.workloads[0].budget = Some(json!({"minAvailable": 1}));
    AddOn {
        name: "older-istiod",
        holds: Some(("istiod", "BudgetNeverAllows")),
        ..add_on
    }
}

/// With one policy on pods, without which Kyverno intercepts none.
fn kyverno() -> AddOn {
    let controller = |name| {
        let rolling = json!({"maxSurge": 1, "maxUnavailable": "40%"});
        deployment(name, 1).rolling(rolling).prefers_to_spread()
    };
    let workloads = [
        controller("admission").empty_dir().serving(),
        controller("background"),
        controller("cleanup"),
        controller("reports").empty_dir(),
    ];
    let guarded = [
        "pods",
        "deployments",
        "replicasets",
        "daemonsets",
        "statefulsets",
        "jobs",
        "cronjobs",
    ];
    let policy = validating("Fail", &["", "apps", "batch"], &guarded);
    AddOn {
        webhooks: vec![
            policy.namespaces(NAMESPACE_NAME, "NotIn", &["kube-system", "kyverno"]),
            mutating("Fail", &["kyverno.io"], &["clusterpolicies", "policies"]),
        ],
        guards_pods: true,
        ..add_on("kyverno", workloads)
    }
}

/// The operator, and what it makes for three Nodes. Its own pod tolerates every taint, and so the cordon.
fn calico() -> AddOn {
    let on_host = json!({"hostNetwork": true});
    let operator = deployment("tigera-operator", 1)
        .tolerates_everything()
        .pod(on_host.clone());
    let port = json!({"containers": [{"name": "app", "image": "app", "ports": [{"containerPort": 5473, "hostPort": 5473}]}]});
    let typha = deployment("typha", 2).rolling(json!({"maxSurge": "100%", "maxUnavailable": 1}));
    let typha = typha
        .priority(CLUSTER_CRITICAL)
        .tolerates_control_plane()
        .pod(on_host.clone())
        .pod(port);
    let mut controllers = deployment("kube-controllers", 1)
        .priority(CLUSTER_CRITICAL)
        .tolerates_control_plane();
    controllers.spec["strategy"] = json!({"type": "Recreate"});
    let workloads = [
        operator,
        typha.budget(json!({"maxUnavailable": 1})),
        controllers,
        node_agent("node").pod(on_host),
    ];
    AddOn {
        holds: Some(("tigera-operator", "PodKeepsReturning")),
        ..add_on("calico", workloads)
    }
}

fn ebs_csi_driver() -> AddOn {
    let tolerations = json!({"tolerations": [
        {"key": "CriticalAddonsOnly", "operator": "Exists"},
        {"effect": "NoExecute", "operator": "Exists", "tolerationSeconds": 300},
    ]});
    let controller = deployment("controller", 2)
        .rolling(json!({"maxUnavailable": 1}))
        .requests("10m", "40Mi");
    let controller = controller
        .priority(CLUSTER_CRITICAL)
        .prefers_to_spread()
        .empty_dir()
        .pod(tolerations);
    add_on(
        "ebs-csi-driver",
        [
            controller.budget(json!({"maxUnavailable": 1})),
            node_agent("node"),
        ],
    )
}

fn aws_load_balancer_controller() -> AddOn {
    let controller = deployment("controller", 2)
        .priority(CLUSTER_CRITICAL)
        .prefers_to_spread();
    let for_pods = |policy, opt_in| {
        let webhook = mutating(policy, &[""], &["pods"]).namespaces(opt_in, "In", &["enabled"]);
        webhook.objects("app", "NotIn", &["controller"])
    };
    AddOn {
        webhooks: vec![
            for_pods("Ignore", OPT_INS[1]),
            for_pods("Fail", "elbv2.k8s.aws/quic-server-id-inject"),
            mutating("Fail", &[""], &["services"]),
            validating("Fail", &["networking.k8s.io"], &["ingresses"]),
        ],
        ..add_on("aws-load-balancer-controller", [controller.serving()])
    }
}

fn gatekeeper() -> AddOn {
    let part = |name, replicas| {
        deployment(name, replicas)
            .priority(CLUSTER_CRITICAL)
            .requests("100m", "512Mi")
    };
    let manager = part("controller-manager", 3)
        .prefers_to_spread()
        .budget(json!({"minAvailable": 1}));
    let everything = [
        "*",
        "pods/eviction",
        "pods/binding",
        "deployments/scale",
        "replicasets/scale",
    ];
    let webhooks = [
        validating("Ignore", &["*"], &everything),
        mutating("Ignore", &["*"], &everything),
        validating("Fail", &[""], &["namespaces"]),
    ];
    AddOn {
        webhooks: webhooks
            .map(|it| it.namespaces(NAMESPACE_NAME, "NotIn", &["gatekeeper"]))
            .into(),
        ..add_on(
            "gatekeeper",
            [manager.serving(), part("audit", 1).empty_dir()],
        )
    }
}

fn deployment(name: &'static str, replicas: usize) -> Workload {
    Workload {
        kind: "Deployment",
        name,
        spec: json!({"replicas": replicas}),
        pod_spec: json!({}),
        budget: None,
        autoscaler: None,
        serves_webhooks: false,
    }
}

fn node_agent(name: &'static str) -> Workload {
    let agent = Workload {
        kind: "DaemonSet",
        spec: json!({}),
        ..deployment(name, 0)
    };
    let state = json!({"volumes": [{"name": "state", "hostPath": {"path": "/var/lib/agent"}}]});
    agent
        .priority("system-node-critical")
        .tolerates_everything()
        .pod(state)
}

impl Workload {
    fn pod(mut self, fields: Value) -> Self {
        self.pod_spec = merged(self.pod_spec, &fields);
        self
    }

    fn rolling(mut self, limits: Value) -> Self {
        self.spec["strategy"] = json!({"rollingUpdate": limits});
        self
    }

    fn budget(self, spec: Value) -> Self {
        Self {
            budget: Some(spec),
            ..self
        }
    }

    fn serving(self) -> Self {
        Self {
            serves_webhooks: true,
            ..self
        }
    }

    fn priority(self, class: &str) -> Self {
        self.pod(json!({"priorityClassName": class}))
    }

    fn requests(self, cpu: &str, memory: &str) -> Self {
        let resources = json!({"requests": {"cpu": cpu, "memory": memory}});
        self.pod(json!({"containers": [{"name": "app", "image": "app", "resources": resources}]}))
    }

    fn empty_dir(self) -> Self {
        self.pod(json!({"volumes": [{"name": "scratch", "emptyDir": {}}]}))
    }

    fn prefers_to_spread(self) -> Self {
        let term = json!({"labelSelector": {"matchLabels": {"app": self.name}}, "topologyKey": "kubernetes.io/hostname"});
        let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]});
        self.pod(json!({"affinity": {"podAntiAffinity": preferred}}))
    }

    fn tolerates_control_plane(self) -> Self {
        self.pod(json!({"tolerations": [
            {"key": "CriticalAddonsOnly", "operator": "Exists"},
            {"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"},
        ]}))
    }

    fn tolerates_everything(self) -> Self {
        let tolerations = ["NoSchedule", "NoExecute"]
            .map(|effect| json!({"effect": effect, "operator": "Exists"}));
        self.pod(json!({"tolerations": tolerations}))
    }
}

fn validating(failure_policy: &str, groups: &[&str], resources: &[&str]) -> Webhook {
    let rule = json!({"apiGroups": groups, "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": resources});
    Webhook {
        kind: "ValidatingWebhookConfiguration",
        fields: json!({
            "failurePolicy": failure_policy, "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"],
        }),
    }
}

fn mutating(failure_policy: &str, groups: &[&str], resources: &[&str]) -> Webhook {
    Webhook {
        kind: "MutatingWebhookConfiguration",
        ..validating(failure_policy, groups, resources)
    }
}

impl Webhook {
    fn namespaces(self, key: &str, operator: &str, values: &[&str]) -> Self {
        self.selecting("namespaceSelector", key, operator, values)
    }

    fn objects(self, key: &str, operator: &str, values: &[&str]) -> Self {
        self.selecting("objectSelector", key, operator, values)
    }

    fn selecting(mut self, selector: &str, key: &str, operator: &str, values: &[&str]) -> Self {
        self.fields[selector] =
            json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        self
    }
}
