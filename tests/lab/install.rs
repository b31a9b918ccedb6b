//! Running offramp as the chart would: its arguments, ServiceAccounts, rights and certificates.
//! Only addresses and mount points are replaced, because they run as plain processes. `tests/pods` runs them as Pods.

use std::collections::BTreeMap;
use std::{fs, path::PathBuf, process::Command};

use k8s_openapi::ByteString;
use offramp::client::{Connection, Security, Token};
use serde_json::{Value, json};

use crate::api::{self, items, merged};
use crate::process::{self, Process, free_port};
use crate::{Scene, token, tools};

const MOUNT: &str = "/etc/offramp";

pub struct Offramp {
    /// By program, without the `offramp-`.
    processes: BTreeMap<String, Process>,
    ports: BTreeMap<String, u16>,
    admin_ports: BTreeMap<String, u16>,
    pub manifests: Vec<Value>,
    /// Holds `ca.crt`, `tls.crt`, `tls.key`, and the orchestrator's `token`.
    folder: PathBuf,
}

impl Scene {
    /// The orchestrator, drain and node-deletion.
    pub async fn offramp(&self) -> Offramp {
        self.offramp_with(json!({})).await
    }

    pub async fn offramp_with(&self, values: Value) -> Offramp {
        let mut offramp = self.install(values).await;
        offramp
            .start(&["drain", "node-deletion", "orchestrator"])
            .await;
        offramp
    }

    /// Applies the chart, narrowed to this scene's namespace, runs its Job, and starts no program.
    pub async fn install(&self, values: Value) -> Offramp {
        let defaults = json!({"namespaces": [self.name], "alwaysRenderUninstallHook": true});
        let file = self.folder.join("values.json");
        fs::write(&file, merged(defaults, &values).to_string()).unwrap();
        let mut helm = self.tool(
            "helm",
            "management",
            &format!("template {0} --namespace {0}", self.name),
        );
        helm.arg(tools::repository().join("deploy/chart"))
            .arg("--values")
            .arg(file);
        let manifests = api::documents(&process::run(helm).await.exits(0).stdout);

        let matters = |object: &&Value| {
            object["kind"] == "ServiceAccount" || object["kind"].as_str().unwrap().contains("Role")
        };
        futures::future::join_all(
            manifests
                .iter()
                .filter(matters)
                .map(|object| self.management.apply(object)),
        )
        .await;
        fs::write(
            self.folder.join("token"),
            token(&self.management, "offramp-orchestrator", &["offramp"]).await,
        )
        .unwrap();
        let plane = &self.lab.management;
        let mut ports = BTreeMap::new();
        for account in manifests
            .iter()
            .filter(|object| object["kind"] == "ServiceAccount")
            .map(api::name)
        {
            let kubeconfig = plane.kubeconfig(
                plane.port,
                &token(&self.management, account, &[]).await,
                &self.name,
            );
            fs::write(self.folder.join(account), kubeconfig).unwrap();
            ports.insert(
                account.trim_start_matches("offramp-").to_owned(),
                free_port(),
            );
        }
        let offramp = Offramp {
            processes: BTreeMap::new(),
            ports,
            admin_ports: BTreeMap::new(),
            manifests,
            folder: self.folder.clone(),
        };
        offramp.run_job("certificates").await.exits(0);
        let secret = values["tls"]["existingSecret"].as_str();
        self.mount_secret(secret.unwrap_or("offramp-tls")).await;
        offramp
    }

    /// Runs the first container of a Job that is in the cluster, with its ServiceAccount's rights.
    pub async fn run_applied_job(&self, job: &Value) -> process::Output {
        let pod = &job["spec"]["template"]["spec"];
        let account = pod["serviceAccountName"].as_str().unwrap();
        let plane = &self.lab.management;
        let token = token(&self.management, account, &[]).await;
        fs::write(
            self.folder.join(account),
            plane.kubeconfig(plane.port, &token, &self.name),
        )
        .unwrap();
        let mut command = self.cli(account, "");
        command.args(
            items(&pod["containers"][0]["args"])
                .iter()
                .map(|it| it.as_str().unwrap()),
        );
        process::run(command).await
    }

    /// Writes a Secret's entries where the programs look for them, as a kubelet would.
    pub async fn mount_secret(&self, name: &str) {
        let secret = self.management.get("Secret", name).await;
        for (file, content) in secret["data"].as_object().unwrap() {
            let content: ByteString = serde_json::from_value(content.clone()).unwrap();
            fs::write(self.folder.join(file), content.0).unwrap();
        }
    }
}

impl Offramp {
    pub async fn start(&mut self, programs: &[&str]) {
        for program in programs {
            self.start_as(program, program).await;
        }
    }

    /// Starts a replica of `program` under the name `replica`.
    pub async fn start_as(&mut self, program: &str, replica: &str) {
        let admin = *self
            .admin_ports
            .entry(replica.to_owned())
            .or_insert_with(free_port);
        let mut process = Process::start(
            self.command("Deployment", program, admin),
            self.folder.join(format!("{replica}.log")),
        );
        process.listening(admin).await;
        self.processes.insert(replica.to_owned(), process);
    }

    /// Runs the chart's Job `offramp-<name>`, with its rights.
    pub async fn run_job(&self, name: &str) -> process::Output {
        process::run(self.command("Job", name, 0)).await
    }

    /// Runs the chart's CronJob `offramp-<name>` once, with its rights.
    pub async fn run_cron_job(&self, name: &str) -> process::Output {
        process::run(self.command("CronJob", name, 0)).await
    }

    /// The first container of the chart's Deployment, Job or CronJob `offramp-<name>`. A Job's name may end in a hash.
    fn command(&self, kind: &str, name: &str, admin_port: u16) -> Command {
        let object = self.manifests.iter().find(|object| {
            object["kind"] == kind && api::name(object).starts_with(&format!("offramp-{name}"))
        });
        let object = object.unwrap_or_else(|| panic!("the chart has no {kind} for {name}"));
        let pod =
            &object.pointer("/spec/jobTemplate").unwrap_or(object)["spec"]["template"]["spec"];
        let container = &pod["containers"][0];
        let mut command =
            process::command(tools::program(container["command"][0].as_str().unwrap()));
        command.env(
            "KUBECONFIG",
            self.folder
                .join(pod["serviceAccountName"].as_str().unwrap()),
        );
        command.envs(items(&container["env"]).iter().map(|entry| {
            (
                entry["name"].as_str().unwrap(),
                entry["value"].as_str().unwrap(),
            )
        }));
        command.args(items(&container["args"]).iter().map(|argument| {
            let argument = argument.as_str().unwrap();
            match argument.trim_start_matches('-').split_once('=') {
                Some(("listen", _)) => format!("--listen=127.0.0.1:{}", self.ports[name]),
                Some(("admin-listen", _)) => format!("--admin-listen=127.0.0.1:{admin_port}"),
                Some((service, _)) if self.ports.contains_key(service) => {
                    format!("--{service}={}", self.url(service))
                }
                _ => argument.replace(MOUNT, self.folder.to_str().unwrap()),
            }
        }));
        command
    }

    pub fn process(&mut self, replica: &str) -> &mut Process {
        self.processes.get_mut(replica).unwrap()
    }

    pub fn processes(&self) -> impl Iterator<Item = (&String, &Process)> {
        self.processes.iter()
    }

    /// `VmRSS` or `VmHWM` in MiB, summed over the running programs.
    pub fn memory(&self, field: &str) -> f64 {
        self.processes
            .values()
            .map(|process| process.memory(field))
            .sum()
    }

    /// Makes programs that start from now on find `service` at `port`, such as a relay's.
    pub fn redirect(&mut self, service: &str, port: u16) {
        self.ports.insert(service.to_owned(), port);
    }

    /// Makes replicas of `program` that start from now on find the management API at `port`.
    pub fn reach_management_through(&self, program: &str, port: u16) {
        let file = self.folder.join(format!("offramp-{program}"));
        let mut kubeconfig: Value =
            serde_json::from_str(&fs::read_to_string(&file).unwrap()).unwrap();
        kubeconfig["clusters"][0]["cluster"]["server"] = json!(format!("https://127.0.0.1:{port}"));
        fs::write(file, kubeconfig.to_string()).unwrap();
    }

    pub fn url(&self, service: &str) -> String {
        format!("https://127.0.0.1:{}", self.ports[service])
    }

    /// With the orchestrator's token.
    pub fn connect(&self, service: &str) -> Connection {
        self.connect_as(service, Some(Token::File(self.folder.join("token"))))
    }

    pub fn connect_as(&self, service: &str, token: Option<Token>) -> Connection {
        let security = Security {
            ca_file: Some(self.folder.join("ca.crt")),
            server_name: None,
            token,
        };
        Connection::with_security(&self.url(service), security).unwrap()
    }

    pub fn admin_ports(&self) -> Vec<u16> {
        self.admin_ports.values().copied().collect()
    }

    pub async fn is_live(&self, replica: &str) -> bool {
        api::http(self.admin_ports[replica], "/healthz", None)
            .await
            .is_some()
    }

    pub async fn metrics(&self, replica: &str) -> String {
        api::http(self.admin_ports[replica], "/metrics", None)
            .await
            .unwrap_or_default()
    }

    /// The sum of the samples whose lines start with `series`.
    pub async fn metric(&self, replica: &str, series: &str) -> f64 {
        let text = self.metrics(replica).await;
        text.lines()
            .filter(|line| line.starts_with(series))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }
}

impl Drop for Offramp {
    fn drop(&mut self) {
        for (name, process) in self.processes.iter().filter(|_| std::thread::panicking()) {
            eprintln!("--- {name}\n{}", process.log_tail(3));
        }
    }
}
