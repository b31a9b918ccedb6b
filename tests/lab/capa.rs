//! A lab in which the AWS provider's own reconcilers and webhooks run against moto.

use std::fs;
use std::sync::Arc;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::api::{self, Kube};
use crate::api_link::ApiLink;
use crate::control_plane::ADMIN_TOKEN;
use crate::moto::{EksEndpoint, Moto};
use crate::process::{Process, command, free_port};
use crate::{Lab, capi, eventually, install_crd, tools};

/// The kinds whose webhooks `tests/capa-host` serves, as they stand at the end of a webhook's path.
const KINDS_WITH_WEBHOOKS: [&str; 6] = [
    "awscluster",
    "awsmachine",
    "awsclustercontrolleridentity",
    "awsclusterroleidentity",
    "awsclusterstaticidentity",
    "awsmanagedcontrolplane",
];
/// The role that the provider gives an EKS cluster unless it is told another.
const EKS_ROLE: &str = "eks-controlplane.cluster-api-provider-aws.sigs.k8s.io";
/// moto's log tells the provider's calls from offramp's by this.
pub const PROVIDER_KEY: &str = "provider";

pub struct CapaLab {
    provider: Process,
    pub moto: Moto,
    _eks_endpoint: ApiLink,
    pub lab: Arc<Lab>,
}

impl CapaLab {
    /// Starts a private lab. The shared one will not do, because other scenarios install the provider's kinds there
    /// without their schemas.
    pub async fn start() -> Self {
        let lab = Lab::private();
        // The provider calls each EKS cluster's API with a token that only AWS could check. This link replaces that
        // token with an administrator's.
        let eks_endpoint = ApiLink::as_admin(&lab.workload).await;
        let eks = EksEndpoint {
            port: eks_endpoint.port,
            certificate: lab.workload.certificate(),
        };
        let management = lab.management.connect("").await;
        let config = tools::folder().join("capa-host-manifests/config");
        let crds = api::manifests(&config.join("crd/bases"));
        let (moto, ()) = tokio::join!(
            Moto::start(lab.folder(), Some(eks)),
            install_crds(&management, &crds)
        );
        let role = format!("CreateRole&RoleName={EKS_ROLE}&AssumeRolePolicyDocument=%7B%7D");
        moto.call("iam", &role).await;
        add_vpc_cni(&lab.workload.connect("kube-system").await).await;

        let plane = &lab.management;
        let kubeconfig = lab.folder().join("capa.kubeconfig");
        fs::write(
            &kubeconfig,
            plane.kubeconfig(plane.port, ADMIN_TOKEN, "default"),
        )
        .unwrap();
        let port = free_port();
        capi::register_webhooks(plane, "capa", &config, &KINDS_WITH_WEBHOOKS, port).await;
        let mut host = command(tools::tool("capa-host"));
        host.env("KUBECONFIG", kubeconfig)
            .env("AWS_ENDPOINT_URL", &moto.url)
            .env("AWS_ACCESS_KEY_ID", PROVIDER_KEY)
            .env("POD_NAMESPACE", "capa-system")
            .arg(format!("--webhook-port={port}"))
            .arg("--webhook-cert-dir")
            .arg(plane.folder());
        let mut provider = Process::start(host, lab.folder().join("capa.log"));
        provider.listening(port).await;
        Self {
            provider,
            moto,
            _eks_endpoint: eks_endpoint,
            lab,
        }
    }

    /// Waits until the provider's log has a failed reconciliation that mentions both.
    pub async fn provider_fails(&self, object: &str, error: &str) {
        let is_it = |line: &str| {
            ["Reconciler error", object, error]
                .iter()
                .all(|it| line.contains(it))
        };
        let what = format!("the provider fails on {object} with {error}");
        eventually(&what, async || self.provider.log().lines().any(is_it)).await;
    }
}

impl Drop for CapaLab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.provider.log();
            let errors: Vec<_> = log.lines().filter(|line| line.starts_with('E')).collect();
            for error in errors.iter().rev().take(4) {
                eprintln!("--- the provider: {}", offramp::text::clip(error, 700));
            }
        }
    }
}

/// Installs the provider's CRDs, with the contract label and the scopes that kustomize gives them in its releases.
async fn install_crds(kube: &Kube, crds: &[Value]) {
    join_all(crds.iter().map(async |crd| {
        let mut crd = crd.clone();
        crd["metadata"]["labels"] = json!({"cluster.x-k8s.io/v1beta1": "v1beta2"});
        if crd["spec"]["names"]["kind"]
            .as_str()
            .unwrap()
            .ends_with("Identity")
        {
            crd["spec"]["scope"] = json!("Cluster");
        }
        install_crd(kube, &crd).await;
    }))
    .await;
}

/// Every EKS cluster comes with this DaemonSet, and the provider fails without it.
async fn add_vpc_cni(kube_system: &Kube) {
    let labels = json!({"k8s-app": "aws-node"});
    let containers = json!([{"name": "aws-node", "image": "never-pulled"}]);
    let spec = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": {"containers": containers}},
    });
    kube_system
        .create("DaemonSet", "aws-node", json!({"spec": spec}))
        .await;
}
