//! Whether the chart's uninstall Job runs because Helm is uninstalling. `helm template` prints that hook among the
//! other objects, and whatever applies them starts it at once.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::{Api, Client, ResourceExt};
use offramp::text;
use offramp_clusters::{explain, request, with_timeout};
use offramp_kinds::api::has_code;

const JOB: &str = "offramp-uninstall";
const ACCOUNT: &str = "offramp-release";
/// Helm puts this on what it installs, and leaves it out of what it prints.
const INSTALLED_BY_HELM: &str = "meta.helm.sh/release-name";

/// `record` is `NAMESPACE/SECRET`, where Helm keeps the release by default.
pub(super) async fn is_uninstalling(client: &Client, record: &str) -> anyhow::Result<bool> {
    let (namespace, name) = record.split_once('/').unwrap_or_default();
    text::check_name("the release's namespace", namespace)?;
    text::check_name("the release's Secret", name)?;

    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let account = request(
        &format!("reading ServiceAccount {ACCOUNT}"),
        accounts.get(ACCOUNT),
    )
    .await?;
    if !account.annotations().contains_key(INSTALLED_BY_HELM) {
        return Ok(false);
    }

    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let status = match with_timeout(secrets.get_metadata(name)).await {
        Ok(record) => record.labels().get("status").cloned().unwrap_or_default(),
        // After an upgrade that failed, the right may still name the record before this one.
        Err(error) if has_code(&error, 404) || has_code(&error, 403) => String::new(),
        Err(error) => return Err(explain(&format!("reading Secret {name}"), &error).into()),
    };
    // Helm stores this status before it makes a hook.
    if status == "uninstalling" {
        return Ok(true);
    }

    // Flux keeps the record in another namespace, and a rollback under another name. But the program that installed
    // the release makes this Job only to uninstall it.
    let jobs = Api::<Job>::namespaced(client.clone(), namespace);
    let job = request(&format!("reading Job {JOB}"), jobs.get_metadata_opt(JOB)).await?;
    let writes = job.iter().flat_map(|job| job.managed_fields());
    if writes
        .filter_map(|write| write.manager.as_deref())
        .any(|manager| is_installer(manager, &account))
    {
        return Ok(true);
    }
    // An error stops an uninstall, which would otherwise leave the hooks behind.
    anyhow::ensure!(
        status == "deployed",
        "nothing shows that Helm is uninstalling offramp, so nothing is released. If it is, \
         release the Clusters with kubectl offramp release, and then uninstall with --no-hooks"
    );
    Ok(false)
}

/// Whether this field manager wrote Helm's annotation. kubectl can only have copied it.
fn is_installer(manager: &str, account: &ServiceAccount) -> bool {
    let field = format!("f:{INSTALLED_BY_HELM}");
    let own_writes = account
        .managed_fields()
        .iter()
        .filter(|write| write.manager.as_deref() == Some(manager));
    let mut fields = own_writes.filter_map(|write| write.fields_v1.as_ref());
    !manager.starts_with("kubectl")
        && fields.any(|fields| {
            fields.0["f:metadata"]["f:annotations"]
                .get(&field)
                .is_some()
        })
}
