//! Cluster API's own reconcilers and admission webhooks, which `tests/capi-host` runs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use k8s_openapi::ByteString;
use serde_json::json;

use crate::control_plane::{ADMIN_TOKEN, ControlPlane};
use crate::process::{Process, command, free_port};
use crate::{api, eventually, tools};

/// The kinds whose webhooks the host serves, as they stand at the end of a webhook's path.
const KINDS_WITH_WEBHOOKS: [&str; 6] = [
    "cluster",
    "machine",
    "machinedeployment",
    "machinedrainrule",
    "machinehealthcheck",
    "machineset",
];

/// The webhooks skip an object with this label. It stands for one that was stored before a rule existed, or under a
/// feature gate that the lab has off.
pub const UNVALIDATED: &str = "lab.test/unvalidated";

/// `make test-capi-v1.14` chooses another version of Cluster API with this variable.
fn host() -> String {
    env::var("OFFRAMP_CAPI_HOST").unwrap_or_else(|_| "capi-host".to_owned())
}

pub fn runs_capi_v1_14() -> bool {
    host() == "capi-host-v1.14"
}

pub(crate) fn manifests() -> PathBuf {
    tools::folder().join(format!("{}-manifests", host()))
}

pub(crate) fn core_config() -> PathBuf {
    if runs_capi_v1_14() {
        manifests().join("core/config")
    } else {
        manifests().join("config")
    }
}

fn part_command(management: &ControlPlane, part: &str) -> Command {
    let kubeconfig = management.folder().join(format!("capi-{part}.kubeconfig"));
    let content = management.kubeconfig(management.port, ADMIN_TOKEN, "default");
    fs::write(&kubeconfig, content).unwrap();
    let mut host = command(tools::tool(&host()));
    host.env("KUBECONFIG", kubeconfig).args(["--part", part]);
    host
}

pub(crate) fn start_reconcilers(management: &ControlPlane, lag_file: &Path) -> Process {
    let mut host = part_command(management, "core");
    host.arg("--lag-file").arg(lag_file);
    Process::start(host, management.folder().join("capi-core.log"))
}

/// Returns once the API server calls them.
pub(crate) async fn start_webhooks(management: &ControlPlane) -> Process {
    let (process, port) = start_part_with_webhooks(management, "webhooks").await;
    register_webhooks(
        management,
        "capi",
        &core_config(),
        &KINDS_WITH_WEBHOOKS,
        port,
    )
    .await;

    // The API server learns of a webhook through a watch. This Machine lacks a bootstrap, which only the
    // validating webhook minds, and that is the last to be registered.
    let machines = management.connect("default").await.api("Machine");
    let invalid = serde_json::from_value(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": "probe"},
        "spec": {
            "clusterName": "probe", "bootstrap": {}, "infrastructureRef": crate::provider_ref("LabMachine", "probe"),
        },
    }))
    .unwrap();
    let dry_run = kube::api::PostParams {
        dry_run: true,
        field_manager: None,
    };
    eventually("Cluster API's webhooks are in force", async || {
        let answer = machines.create(&dry_run, &invalid).await;
        answer.is_err_and(|error| error.to_string().contains("denied the request"))
    })
    .await;
    process
}

/// Returns the process, and the port of its webhooks.
pub(crate) async fn start_part_with_webhooks(
    management: &ControlPlane,
    part: &str,
) -> (Process, u16) {
    let port = free_port();
    let mut host = part_command(management, part);
    host.arg(format!("--webhook-port={port}"))
        .arg("--webhook-cert-dir")
        .arg(management.folder());
    let mut process = Process::start(host, management.folder().join(format!("capi-{part}.log")));
    process.listening(port).await;
    (process, port)
}

/// Registers a provider's webhooks for `kinds`, as its `config` folder declares them, but at a loopback port.
pub(crate) async fn register_webhooks(
    management: &ControlPlane,
    provider: &str,
    config: &Path,
    kinds: &[&str],
    port: u16,
) {
    let kube = management.connect("").await;
    for mut configuration in api::manifests(&config.join("webhook")) {
        // All providers use the same names, until their releases add a prefix.
        let name = format!("{provider}-{}", api::name(&configuration));
        configuration["metadata"]["name"] = json!(name);
        let webhooks = configuration["webhooks"].as_array_mut().unwrap();
        webhooks.retain_mut(|webhook| {
            let path = webhook["clientConfig"]["service"]["path"]
                .as_str()
                .unwrap()
                .to_owned();
            webhook["clientConfig"] = json!({
                "url": format!("https://127.0.0.1:{port}{path}"),
                "caBundle": ByteString(management.certificate().into()),
            });
            let has_no_label = json!({"key": UNVALIDATED, "operator": "DoesNotExist"});
            webhook["objectSelector"] = json!({"matchExpressions": [has_no_label]});
            let kind = path.rsplit('-').next().unwrap();
            kinds.contains(&kind) && !path.starts_with("/validate-scale-")
        });
        kube.apply(&configuration).await;
    }
}
