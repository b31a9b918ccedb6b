//! A Cluster whose network the provider really creates.

use offramp_kinds::marks;
use offramp_kinds::records::{ClusterTeardown, TeardownStatus};
use offramp_tests::api::{self, Kube, items, merged};
use offramp_tests::aws::REGION;
use offramp_tests::capa::CapaLab;
use offramp_tests::install::Offramp;
use offramp_tests::moto::Moto;
use offramp_tests::{Scene, eventually, provider_ref};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    AwsCluster,
    Eks,
}

pub struct Cluster<'a> {
    pub moto: &'a Moto,
    pub kube: Kube,
    pub name: String,
    /// The kind of the provider's object, which has the Cluster's name.
    pub kind: &'static str,
    pub kubernetes_name: String,
    pub vpc: String,
    pub private_subnets: Vec<String>,
    /// The group that lets load balancers reach the Nodes.
    pub node_security_group: String,
}

/// The orchestrator and infra-teardown, with moto as their AWS.
pub async fn start_offramp(lab: &CapaLab, scene: &Scene, values: Value) -> Offramp {
    let env = json!([{"name": "AWS_ENDPOINT_URL", "value": lab.moto.url}]);
    let values = merged(json!({"infraTeardown": {"env": env}}), &values);
    let mut offramp = scene.install(values).await;
    offramp.start(&["infra-teardown", "orchestrator"]).await;
    offramp
}

impl<'a> Cluster<'a> {
    /// `teardown` is the value of its label, if it has one. `network` is laid over the provider's `spec.network`.
    pub async fn create(
        lab: &'a CapaLab,
        scene: &Scene,
        name: &str,
        flavour: Flavour,
        teardown: Option<&str>,
        network: Value,
    ) -> Self {
        let kube = scene.management.clone();
        let network = merged(json!({"vpc": {"availabilityZoneUsageLimit": 2}}), &network);
        let mut spec = json!({"region": REGION, "sshKeyName": "", "network": network});
        let (kind, references) = match flavour {
            Flavour::AwsCluster => {
                // Otherwise the provider would look up a name that moto has invented.
                spec["controlPlaneLoadBalancer"] =
                    json!({"loadBalancerType": "nlb", "dnsResolutionCheck": "None"});
                (
                    "AWSCluster",
                    json!({"infrastructureRef": provider_ref("AWSCluster", name)}),
                )
            }
            Flavour::Eks => {
                kube.create("AWSManagedCluster", name, json!({"spec": {}}))
                    .await;
                let references = json!({
                    "infrastructureRef": provider_ref("AWSManagedCluster", name),
                    "controlPlaneRef": provider_ref("AWSManagedControlPlane", name),
                });
                ("AWSManagedControlPlane", references)
            }
        };
        kube.create(kind, name, json!({"spec": spec})).await;
        let labels = teardown.map(|mode| json!({marks::TEARDOWN: mode}));
        let cluster = json!({"metadata": {"labels": labels}, "spec": references});
        kube.create("Cluster", name, cluster).await;

        let groups = |object: &Value| object["status"]["networkStatus"]["securityGroups"].clone();
        let is_ready = |it: &Value| it["status"]["ready"] == true && groups(it)["node"].is_object();
        let object = kube.until(kind, name, "is ready", is_ready).await;
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let network = &object["spec"]["network"];
        let private = items(&network["subnets"])
            .iter()
            .filter(|it| it["isPublic"] != true);
        let role = if flavour == Flavour::Eks {
            "node"
        } else {
            "lb"
        };
        Self {
            moto: &lab.moto,
            kubernetes_name: object["spec"]["eksClusterName"]
                .as_str()
                .unwrap_or(name)
                .to_owned(),
            vpc: text(&network["vpc"]["id"]),
            private_subnets: private.map(|subnet| text(&subnet["resourceID"])).collect(),
            node_security_group: text(&groups(&object)[role]["id"]),
            name: name.to_owned(),
            kind,
            kube,
        }
    }

    /// A Machine with an instance. `spec` is laid over the AWSMachine's.
    pub async fn add_machine(&self, spec: Value) {
        let name = &self.name;
        let metadata = json!({"labels": {"cluster.x-k8s.io/cluster-name": name}});
        let bootstrap = json!({"metadata": metadata, "stringData": {"value": "#cloud-config", "format": "cloud-config"}});
        self.kube.create("Secret", name, bootstrap).await;
        let defaults = json!({
            "instanceType": "m5.large", "ami": {"id": self.image().await}, "cloudInit": {"insecureSkipSecretsManager": true},
        });
        let instance = json!({"metadata": metadata, "spec": merged(defaults, &spec)});
        self.kube.create("AWSMachine", name, instance).await;
        let spec = json!({
            "clusterName": name, "bootstrap": {"dataSecretName": name}, "infrastructureRef": provider_ref("AWSMachine", name),
        });
        self.kube
            .create("Machine", name, json!({"metadata": metadata, "spec": spec}))
            .await;
        self.kube
            .until("AWSMachine", name, "is ready", |it| {
                it["status"]["ready"] == true
            })
            .await;
    }

    async fn image(&self) -> String {
        let query = format!("RegisterImage&Name={}&RootDeviceName=/dev/sda1", self.name);
        self.moto.create(&query, "imageId", "").await
    }

    /// Waits until the status of the Cluster's ClusterTeardown passes `check`. `what` describes that, for a failure.
    pub async fn record(
        &self,
        what: &str,
        check: impl Fn(&TeardownStatus) -> bool,
    ) -> TeardownStatus {
        eventually(
            &format!("the teardown of {} {what}", self.name),
            async || {
                let records = self.kube.list("ClusterTeardown", "").await.into_iter();
                let mut records =
                    records.map(|it| serde_json::from_value::<ClusterTeardown>(it).unwrap());
                records
                    .find(|it| it.spec.cluster == self.name)?
                    .status
                    .filter(&check)
            },
        )
        .await
    }

    pub async fn recorded(&self) -> TeardownStatus {
        self.record("is recorded", |record| record.scope.is_some())
            .await
    }

    /// Deletes the Cluster, and waits until its AWSMachine, if it has one, is gone.
    pub async fn delete(&self) {
        self.kube.delete("Cluster", &self.name).await;
        eventually("the AWSMachine is gone", async || {
            // The provider looks at a terminating instance once a minute, or when its object changes.
            let nudge = json!({"metadata": {"annotations": {"lab/nudge": jiff::Timestamp::now()}}});
            let machine = self.kube.get("AWSMachine", &self.name).await;
            if api::is_deleting(&machine) {
                let _ = self.kube.try_patch("AWSMachine", &self.name, nudge).await;
                tokio::time::sleep(offramp_tests::seconds(1)).await;
            }
            machine.is_null()
        })
        .await;
    }

    pub async fn gone(&self) {
        self.kube.gone("Cluster", &self.name).await;
    }

    /// offramp's Warning Events about this Cluster, as `reason: message`.
    pub async fn warnings(&self) -> Vec<String> {
        let events = self.kube.list("Event", "").await.into_iter();
        let warnings = events.filter(|event| {
            event["type"] == "Warning"
                && event["reportingComponent"] == "offramp.dev/orchestrator"
                && event["involvedObject"]["name"] == self.name
        });
        warnings
            .map(|event| format!("{}: {}", event["reason"], event["message"]))
            .collect()
    }
}
