//! A cluster as large as Kubernetes allows, with pods as large as real ones.

use fastrand::Rng;
use serde_json::{Value, json};

const PODS_PER_NODE: usize = 30;
const DAEMONS: usize = 4;
const NAMESPACES: usize = 200;
const ZONE: &str = "topology.kubernetes.io/zone";
const HOST: &str = "kubernetes.io/hostname";
const HASH: &str = "7d9c6b5f8";
const TIME: &str = "2026-01-01T00:00:00Z";

/// Each object as JSON.
#[derive(Default)]
pub struct Objects {
    pub machines: Vec<String>,
    pub nodes: Vec<String>,
    pub pods: Vec<String>,
    pub budgets: Vec<String>,
    pub volumes: Vec<String>,
    pub deployments: Vec<String>,
    pub replica_sets: Vec<String>,
    pub stateful_sets: Vec<String>,
}

/// Every Node has four DaemonSet pods, and is about three quarters full. Workloads have 1 to 60 replicas. Of ten,
/// one is a StatefulSet on zonal volumes, two have anti-affinity, two spread over zones, and five have a budget.
pub fn generate(nodes: usize) -> Objects {
    let mut objects = Objects::default();
    for node in 0..nodes {
        objects.add_node(node);
        for daemon in 0..DAEMONS {
            let app = format!("daemon-{daemon}");
            let here = json!({
                "nodeSelectorTerms": [{
                    "matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name(node)]}],
                }],
            });
            let mut pod = pod(
                "kube-system",
                &app,
                &format!("{app}-{node}"),
                "DaemonSet",
                node,
                100,
            );
            pod["spec"]["affinity"] =
                json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": here}});
            objects.pods.push(pod.to_string());
        }
    }
    let mut random = Rng::with_seed(1);
    let mut places = (0..nodes * (PODS_PER_NODE - DAEMONS))
        .map(|slot| slot % nodes)
        .peekable();
    for index in 0.. {
        if places.peek().is_none() {
            break;
        }
        let homes: Vec<_> = places.by_ref().take(random.usize(1..=60)).collect();
        objects.add_workload(index, &homes, [100, 250, 500, 1000][random.usize(..4)]);
    }
    objects
}

fn node_name(index: usize) -> String {
    format!("node-{index:05}")
}

fn zone(node: usize) -> String {
    format!("zone-{}", node % 3)
}

impl Objects {
    fn add_node(&mut self, index: usize) {
        let name = node_name(index);
        let images: Vec<_> = (0..40).map(|it| json!({
            "names": [format!("images.test/team/image-{it}@sha256:{:064}", it)], "sizeBytes": 1 << 27,
        })).collect();
        let node = json!({
            "metadata": {"name": name, "labels": {HOST: name, ZONE: zone(index), "kubernetes.io/os": "linux"}},
            "status": {
                "allocatable": {"cpu": "16", "memory": "64Gi", "pods": "110"},
                "conditions": [{"type": "Ready", "status": "True"}], "images": images,
            },
        });
        self.nodes.push(node.to_string());
        let condition = |it| {
            json!({
                "type": format!("Condition{it}"), "status": "True", "reason": "AsItShouldBe", "lastTransitionTime": TIME,
            })
        };
        let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineSet", "name": "pool", "uid": "set"});
        let machine = json!({
            "metadata": {
                "name": name, "namespace": "fleet", "creationTimestamp": TIME, "ownerReferences": [owner],
                "managedFields": managed_fields(30),
            },
            "spec": {"clusterName": "prod"},
            "status": {"nodeRef": {"name": name}, "conditions": (0..10).map(condition).collect::<Vec<_>>()},
        });
        self.machines.push(machine.to_string());
    }

    fn add_workload(&mut self, index: usize, homes: &[usize], millicores: usize) {
        let app = format!("app-{index}");
        let namespace = format!("team-{}", index % NAMESPACES);
        let selector = json!({"matchLabels": {"app.kubernetes.io/name": app}});
        let is_stateful = index.is_multiple_of(10);
        let mut template = Value::Null;
        for (replica, &node) in homes.iter().enumerate() {
            let name = format!("{app}-{replica}");
            let mut pod = pod(
                &namespace,
                &app,
                &name,
                if is_stateful {
                    "StatefulSet"
                } else {
                    "ReplicaSet"
                },
                node,
                millicores,
            );
            match index % 10 {
                0 => {
                    pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] = json!(name);
                    pod["spec"]["volumes"][0] =
                        json!({"name": "data", "persistentVolumeClaim": {"claimName": name}});
                    let in_zone = json!({
                        "nodeSelectorTerms": [{
                            "matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone(node)]}],
                        }],
                    });
                    let spec = json!({
                        "accessModes": ["ReadWriteOnce"], "claimRef": {"namespace": namespace, "name": name},
                        "nodeAffinity": {"required": in_zone},
                    });
                    self.volumes.push(json!({
                        "metadata": {"name": name, "managedFields": managed_fields(10)}, "spec": spec,
                    }).to_string());
                }
                1 | 2 => {
                    let apart = json!([{"labelSelector": selector, "topologyKey": HOST}]);
                    pod["spec"]["affinity"] = json!({
                        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart},
                    });
                }
                3 | 4 => {
                    let spread = json!({
                        "labelSelector": selector, "topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
                    });
                    pod["spec"]["topologySpreadConstraints"] = json!([spread]);
                }
                _ => {}
            }
            self.pods.push(pod.to_string());
            template = json!({"spec": pod["spec"].take()});
        }
        template["spec"]["nodeName"] = Value::Null;
        let spec = json!({"replicas": homes.len(), "selector": selector, "template": template});
        let named = |name: &str| {
            let metadata = json!({"name": name, "uid": app, "namespace": namespace, "managedFields": managed_fields(60)});
            json!({"metadata": metadata, "spec": spec}).to_string()
        };
        if is_stateful {
            self.stateful_sets.push(named(&app));
        } else {
            self.deployments.push(named(&app));
            self.replica_sets.push(named(&format!("{app}-{HASH}")));
        }
        if index.is_multiple_of(2) {
            let allowed = usize::from(!index.is_multiple_of(200));
            let status = json!({
                "expectedPods": homes.len(), "currentHealthy": homes.len(), "desiredHealthy": homes.len() - allowed,
                "disruptionsAllowed": allowed,
            });
            self.budgets.push(json!({
                "metadata": {"name": app, "namespace": namespace}, "spec": {"selector": selector}, "status": status,
            }).to_string());
        }
    }
}

fn managed_fields(count: usize) -> Value {
    let entry = |it| {
        (
            format!("k:{{\"name\":\"SETTING_{it}\"}}"),
            json!({".": {}, "f:name": {}, "f:value": {}}),
        )
    };
    let fields: serde_json::Map<_, _> = (0..count).map(entry).collect();
    json!([{
        "manager": "kube-controller-manager", "operation": "Update", "time": TIME, "fieldsType": "FieldsV1",
        "fieldsV1": {"f:spec": fields},
    }])
}

fn pod(
    namespace: &str,
    app: &str,
    name: &str,
    owner_kind: &str,
    node: usize,
    millicores: usize,
) -> Value {
    let owner_name = if owner_kind == "ReplicaSet" {
        format!("{app}-{HASH}")
    } else {
        app.to_owned()
    };
    let image = format!("images.test/team/{app}@sha256:{:064}", 0);
    let probe = json!({
        "httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"}, "timeoutSeconds": 1, "periodSeconds": 10,
        "failureThreshold": 3,
    });
    let container = |name: &str, cpu: usize| {
        let environment: Vec<_> = (0..20).map(|it| json!({
            "name": format!("SETTING_{it}"), "value": format!("{app}.{namespace}.svc.cluster.local"),
        })).collect();
        json!({
            "name": name, "image": image, "env": environment, "ports": [{"containerPort": 8080, "protocol": "TCP"}],
            "resources": {"requests": {"cpu": format!("{cpu}m"), "memory": "512Mi"}, "limits": {"memory": "1Gi"}},
            "livenessProbe": probe, "readinessProbe": probe,
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/app"},
                {"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"},
            ],
        })
    };
    let status = |name: &str| {
        json!({
            "name": name, "ready": true, "restartCount": 0, "image": image, "imageID": image,
            "containerID": format!("containerd://{:064}", node), "state": {"running": {"startedAt": TIME}},
        })
    };
    let condition = |type_| json!({"type": type_, "status": "True", "lastProbeTime": null, "lastTransitionTime": TIME});
    let toleration = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    json!({
        "metadata": {
            "name": name, "uid": name, "namespace": namespace, "creationTimestamp": TIME, "managedFields": managed_fields(70),
            "labels": {
                "app.kubernetes.io/name": app, "app.kubernetes.io/component": "server",
                "app.kubernetes.io/version": "1.2.3", "team": namespace, "pod-template-hash": HASH,
            },
            "annotations": {
                "checksum/config": format!("{:064}", 1), "prometheus.io/scrape": "true", "prometheus.io/port": "8080",
            },
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": owner_kind, "name": owner_name, "uid": app, "controller": true,
            }],
        },
        "spec": {
            "nodeName": node_name(node), "restartPolicy": "Always", "schedulerName": "default-scheduler",
            "nodeSelector": {"kubernetes.io/os": "linux"}, "containers": [container("app", millicores), container("proxy", 10)],
            "tolerations": (["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].map(toleration)),
            "volumes": [
                {"name": "config", "configMap": {"name": app}},
                {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
            ],
        },
        "status": {
            "phase": "Running", "startTime": TIME, "containerStatuses": [status("app"), status("proxy")],
            "conditions": ([
                "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled",
            ].map(condition)),
        },
    })
}
