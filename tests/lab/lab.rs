//! A management cluster with Cluster API, and a separate workload cluster.

use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Once, Weak};
use std::{fs, thread};

use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::{TempDir, TempPath};
use tokio::runtime::{Builder, Runtime};

use crate::api::{self, Kube, condition};
use crate::audit::Detail;
use crate::control_plane::{ControlPlane, Role};
use crate::process::Process;
use crate::{capi, sim, tools};

const LAG_FILE: &str = "capi-lags";

pub struct Lab {
    /// Runs the simulators, whichever test happens to have started the lab.
    runtime: Option<Runtime>,
    /// Cluster API's reconcilers. Its webhooks go on when a test stops this.
    pub capi: Mutex<Process>,
    _capi_webhooks: Process,
    pub management: ControlPlane,
    pub workload: ControlPlane,
    folder: TempDir,
}

impl Lab {
    /// The lab that running tests share. It stops when the last of them lets go.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Lab>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let lab = shared.upgrade().unwrap_or_else(Self::private);
        *shared = Arc::downgrade(&lab);
        lab
    }

    pub fn private() -> Arc<Self> {
        Self::with_audit(Detail::Requests)
    }

    pub fn with_audit(detail: Detail) -> Arc<Self> {
        Self::new(Role::Management, detail)
    }

    pub(crate) fn new(management_role: Role, detail: Detail) -> Arc<Self> {
        show_failures_at_once();
        let start = move || {
            let runtime = Builder::new_multi_thread()
                .worker_threads(2)
                .enable_all()
                .build()
                .unwrap();
            let mut lab = runtime.block_on(Self::start(management_role, detail));
            lab.runtime = Some(runtime);
            Arc::new(lab)
        };
        thread::spawn(start)
            .join()
            .unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    }

    async fn start(management_role: Role, detail: Detail) -> Self {
        let folder = TempDir::with_prefix("offramp-lab-").unwrap();
        let workload = async {
            let workload =
                ControlPlane::start(folder.path().join("workload"), Role::Workload, detail).await;
            sim::start_workload(workload.connect("").await);
            workload
        };
        let management = async {
            let management =
                ControlPlane::start(folder.path().join("management"), management_role, detail)
                    .await;
            install_crds(&management.connect("").await, management_role).await;
            management
        };
        let (workload, management) = tokio::join!(workload, management);
        tokio::spawn(sim::provider::run(
            management.connect("").await,
            workload.connect("").await,
        ));

        let capi_webhooks = capi::start_webhooks(&management).await;
        let reconcilers = capi::start_reconcilers(&management, &folder.path().join(LAG_FILE));
        Self {
            runtime: None,
            capi: Mutex::new(reconcilers),
            _capi_webhooks: capi_webhooks,
            management,
            workload,
            folder,
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Until the result is dropped, Cluster API's cache learns nothing about Machines. For a private lab only.
    pub fn hold_machine_cache(&self) -> TempPath {
        let file = self.folder().join(LAG_FILE);
        fs::write(&file, "").unwrap();
        TempPath::try_from_path(file).unwrap()
    }

    /// Work that outlives the test that starts it.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.as_ref().unwrap().spawn(work);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

async fn install_crds(kube: &Kube, role: Role) {
    let mut crds = api::manifests(&capi::core_config().join("crd/bases"));
    // Where Pods run, offramp is installed as its users install it, with its CRDs.
    if role != Role::ManagementWithPods {
        crds.extend(api::manifests(
            &tools::repository().join("deploy/chart/crds"),
        ));
    }
    crds.extend(
        [
            "LabCluster",
            "LabControlPlane",
            "LabMachine",
            "LabMachinePool",
            "LabMachineTemplate",
        ]
        .map(|kind| provider_crd(kind, "Namespaced")),
    );
    join_all(crds.iter().map(|crd| install_crd(kube, crd))).await;
}

pub async fn install_crd(kube: &Kube, crd: &Value) {
    let mut crd = crd.clone();
    // The lab runs no conversion webhook, so it serves the storage version alone.
    crd["spec"]["versions"]
        .as_array_mut()
        .unwrap()
        .retain(|version| version["storage"] == true);
    kube.apply(&crd).await;
    let established = |crd: &Value| condition(crd, "Established")["status"] == "True";
    kube.until(
        "CustomResourceDefinition",
        api::name(&crd),
        "is established",
        established,
    )
    .await;
}

/// A kind that takes any content, with the label by which Cluster API finds its version.
pub fn provider_crd(kind: &str, scope: &str) -> Value {
    let resource = api::resource(kind);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{}", resource.plural, resource.group),
            "labels": {"cluster.x-k8s.io/v1beta2": "v1beta2"},
        },
        "spec": {
            "group": resource.group, "scope": scope, "names": {"kind": kind, "plural": resource.plural},
            "versions": [{"name": resource.version, "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// The test harness keeps a failure's message until the last test has ended, which takes half an hour.
fn show_failures_at_once() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |failure| {
            let _ = writeln!(std::io::stderr(), "{:.2000}", failure.to_string());
            report(failure);
        }));
    });
}
