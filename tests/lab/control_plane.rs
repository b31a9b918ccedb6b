//! etcd, kube-apiserver, and the controllers that a cluster of this role needs.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::ByteString;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use parking_lot::Mutex;
use serde_json::json;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::api::Kube;
use crate::process::{Process, command, free_port};
use crate::real_nodes::{API_ADDRESS, LAB_ADDRESS};
use crate::{audit, eventually, tools::tool};

/// The lab's own requests, which stay out of the audit log.
const LAB_TOKEN: &str = "lab-own-token";
/// For everything under test. Tests look for it in logs.
pub const ADMIN_TOKEN: &str = "admin-secret-token";
pub const SECOND_ADMIN_TOKEN: &str = "second-admin-secret-token";

const WORKLOAD_CONTROLLERS: &str = "deployment,replicaset,statefulset,daemonset,job,disruption,nodelifecycle,\
    taint-eviction-controller,podgc,garbagecollector,namespace,attachdetach,persistentvolume-binder,pvc-protection,pv-protection,\
    endpointslice,resourcequota,horizontalpodautoscaling";
const REAL_POD_CONTROLLERS: &str =
    "cronjob,endpoint,serviceaccount,root-ca-certificate-publisher-controller";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Management,
    /// A management cluster that runs Pods, once it is given [real Nodes](crate::real_nodes).
    ManagementWithPods,
    Workload,
}

impl Role {
    fn controllers(self) -> String {
        match self {
            Self::Management => "garbagecollector,namespace".to_owned(),
            Self::ManagementWithPods => format!("{WORKLOAD_CONTROLLERS},{REAL_POD_CONTROLLERS}"),
            Self::Workload => WORKLOAD_CONTROLLERS.to_owned(),
        }
    }
}

pub struct ControlPlane {
    pub port: u16,
    folder: PathBuf,
    certificate: String,
    _controllers: Vec<Process>,
    api_server: Mutex<Process>,
    _etcd: Process,
}

impl ControlPlane {
    pub async fn start(folder: PathBuf, role: Role, detail: audit::Detail) -> Self {
        fs::create_dir_all(&folder).unwrap();
        let certificate = write_credentials(&folder);
        fs::write(folder.join("audit.json"), audit::policy(detail).to_string()).unwrap();
        let launch = |name: &str, flags: String| {
            let mut command = command(tool(name));
            command.current_dir(&folder).args(flags.split_whitespace());
            Process::start(command, folder.join(format!("{name}.log")))
        };
        let (store, peer, port) = (free_port(), free_port(), free_port());
        let mut etcd = launch("etcd", etcd_flags(store, peer));
        etcd.listening(store).await;
        let mut api_server = launch("kube-apiserver", api_server_flags(store, port, role));
        api_server.listening(port).await;

        let own = kubeconfig(&certificate, port, LAB_TOKEN, "default");
        fs::write(folder.join("lab.kubeconfig"), &own).unwrap();
        ready(&connect(&own).await).await;
        let shared = "--kubeconfig=lab.kubeconfig --secure-port=0 --leader-elect=false --kube-api-qps=500 --kube-api-burst=1000";
        let controllers = role.controllers();
        let mut processes = vec![launch(
            "kube-controller-manager",
            format!(
                "{shared} --controllers={controllers} --node-monitor-grace-period=15s --node-monitor-period=1s \
                 --pvclaimbinder-sync-period=1s --horizontal-pod-autoscaler-sync-period=1s \
                 --flex-volume-plugin-dir=flex --root-ca-file=ca.crt --feature-gates=WatchListClient=false"
            ),
        )];
        processes.extend(
            (role != Role::Management).then(|| launch("kube-scheduler", shared.to_owned())),
        );
        Self {
            port,
            folder,
            certificate,
            _controllers: processes,
            api_server: Mutex::new(api_server),
            _etcd: etcd,
        }
    }

    pub fn kubeconfig(&self, port: u16, token: &str, namespace: &str) -> String {
        kubeconfig(&self.certificate, port, token, namespace)
    }

    /// Holds `server.crt` and `server.key`, which are good for any server of the lab, and their authority's `ca.key`.
    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The cluster's authority, as PEM. The API server also accepts client certificates that it has signed.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A client on the calling runtime.
    pub async fn connect(&self, namespace: &str) -> Kube {
        Kube {
            client: connect(&self.kubeconfig(self.port, LAB_TOKEN, "default")).await,
            namespace: namespace.to_owned(),
        }
    }

    /// A client that adds no credentials and repeats no request, for passing other programs' requests on.
    pub(crate) async fn anonymous_client(&self) -> Client {
        let mut config = config(&self.kubeconfig(self.port, "", "default")).await;
        config.auth_info = Default::default();
        config.default_retry = false;
        Client::try_from(config).unwrap()
    }

    pub(crate) async fn admin_client(&self) -> Client {
        connect(&self.kubeconfig(self.port, ADMIN_TOKEN, "default")).await
    }

    /// Serves TLS as the API server itself does.
    pub(crate) fn tls_acceptor(&self) -> TlsAcceptor {
        let certificate = CertificateDer::from_pem_file(self.folder.join("server.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_file(self.folder.join("server.key")).unwrap();
        #[allow(deprecated, reason = "ring is the provider that kube and tonic use")]
        let config = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key);
        Arc::new(config.unwrap()).into()
    }

    pub async fn restart_api_server(&self) {
        self.api_server.lock().restart();
        ready(&self.connect("").await.client).await;
    }

    /// A token for `account`, signed with the API server's own key. The server itself issues none that is short-lived.
    pub fn sign_token(
        &self,
        account: &serde_json::Value,
        audience: &str,
        expires_in: i64,
    ) -> String {
        let encode = |bytes: &[u8]| {
            json!(ByteString(bytes.to_vec()))
                .as_str()
                .unwrap()
                .replace('+', "-")
                .replace('/', "_")
                .replace('=', "")
        };
        let (metadata, expiry) = (
            &account["metadata"],
            jiff::Timestamp::now().as_second() + expires_in,
        );
        let claims = json!({
            "iss": format!("https://127.0.0.1:{}", self.port), "aud": [audience], "exp": expiry, "iat": expiry - 3600,
            "nbf": expiry - 3600,
            "sub": format!("system:serviceaccount:{}:{}", metadata["namespace"].as_str().unwrap(), crate::api::name(account)),
            "kubernetes.io": {
                "namespace": metadata["namespace"],
                "serviceaccount": {"name": metadata["name"], "uid": metadata["uid"]},
            },
        });
        let body = format!(
            "{}.{}",
            encode(br#"{"alg":"ES256"}"#),
            encode(claims.to_string().as_bytes())
        );
        let key = rcgen::KeyPair::from_pem(
            &fs::read_to_string(self.folder.join("accounts.key")).unwrap(),
        )
        .unwrap();
        // rcgen signs in DER, and a JWT wants the two numbers side by side, 32 bytes each.
        let der = rcgen::SigningKey::sign(&key, body.as_bytes()).unwrap();
        let (r, rest) = der[4..].split_at(der[3].into());
        let fixed = |number: &[u8]| [&[0; 32], number].concat()[number.len()..].to_vec();
        format!("{body}.{}", encode(&[fixed(r), fixed(&rest[2..])].concat()))
    }

    /// Every write that succeeded, in a lab with [`audit::Detail::Objects`].
    pub fn audited_writes(&self) -> Vec<audit::Write> {
        audit::writes(&self.folder.join("audit.log"))
    }

    pub fn audit(&self, mentioning: &str) -> Vec<audit::Request> {
        audit::read(&self.folder.join("audit.log"), mentioning)
    }
}

pub fn kubeconfig(certificate: &str, port: u16, token: &str, namespace: &str) -> String {
    let cluster = json!({
        "server": format!("https://127.0.0.1:{port}"),
        "certificate-authority-data": ByteString(certificate.into()),
    });
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
    });
    config.to_string()
}

pub async fn connect(kubeconfig: &str) -> Client {
    Client::try_from(config(kubeconfig).await).unwrap()
}

async fn config(kubeconfig: &str) -> Config {
    let mut config = Config::from_custom_kubeconfig(
        Kubeconfig::from_yaml(kubeconfig).unwrap(),
        &KubeConfigOptions::default(),
    )
    .await
    .unwrap();
    config.proxy_url = None;
    config
}

async fn ready(client: &Client) {
    let probe = || http::Request::get("/readyz").body(Vec::new()).unwrap();
    eventually("the API server is ready", async || {
        client.request_text(probe()).await.is_ok()
    })
    .await;
}

/// Returns the authority's certificate.
fn write_credentials(folder: &Path) -> String {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(rcgen::DnType::CommonName, "lab");
    let authority =
        rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap())
            .unwrap();
    let addresses = [Ipv4Addr::LOCALHOST, API_ADDRESS, LAB_ADDRESS].map(|it| it.to_string());
    let server_key = rcgen::KeyPair::generate().unwrap();
    let mut server = rcgen::CertificateParams::new(addresses).unwrap();
    server.use_authority_key_identifier_extension = true;
    let server = server.signed_by(&server_key, &authority).unwrap();
    let tokens = [
        ("lab", LAB_TOKEN),
        ("admin", ADMIN_TOKEN),
        ("second-admin", SECOND_ADMIN_TOKEN),
    ];
    let accounts = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let files = [
        ("ca.crt", authority.pem()),
        ("ca.key", authority.key().serialize_pem()),
        ("server.crt", server.pem()),
        ("server.key", server_key.serialize_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        (
            "tokens.csv",
            tokens
                .map(|(user, token)| format!("{token},{user},{user},system:masters\n"))
                .concat(),
        ),
    ];
    files
        .iter()
        .for_each(|(name, content)| fs::write(folder.join(name), content).unwrap());
    authority.pem()
}

/// Without progress notifications, this etcd leaves the watch cache of an idle resource behind.
fn etcd_flags(store: u16, peer: u16) -> String {
    format!(
        "--name=lab --data-dir=etcd --unsafe-no-fsync --logger=zap --heartbeat-interval=10 --election-timeout=100 \
         --listen-client-urls=http://127.0.0.1:{store} --advertise-client-urls=http://127.0.0.1:{store} \
         --listen-peer-urls=http://127.0.0.1:{peer} --initial-advertise-peer-urls=http://127.0.0.1:{peer} \
         --initial-cluster=lab=http://127.0.0.1:{peer} --experimental-watch-progress-notify-interval=1s"
    )
}

/// This etcd is too old for streaming lists.
fn api_server_flags(store: u16, port: u16, role: Role) -> String {
    let for_pods = match role {
        Role::ManagementWithPods => {
            "--kubelet-preferred-address-types=InternalIP --service-cluster-ip-range=10.0.0.0/24"
        }
        // No controller makes the ServiceAccounts that this plugin would ask for. The API server dials a webhook at its
        // Service's address, so those are on loopback.
        Role::Management | Role::Workload => {
            "--disable-admission-plugins=ServiceAccount --service-cluster-ip-range=127.77.0.0/16"
        }
    };
    format!(
        "--etcd-servers=http://127.0.0.1:{store} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
         --endpoint-reconciler-type=none --tls-cert-file=server.crt --tls-private-key-file=server.key \
         --token-auth-file=tokens.csv --authorization-mode=RBAC --anonymous-auth=false \
         --service-account-issuer=https://127.0.0.1:{port} --service-account-key-file=accounts.pub \
         --service-account-signing-key-file=accounts.key --feature-gates=WatchList=false \
         --client-ca-file=ca.crt {for_pods} --audit-policy-file=audit.json --audit-log-path=audit.log --audit-log-maxsize=4000"
    )
}
