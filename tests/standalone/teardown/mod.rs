//! `kubectl offramp teardown --vpc` and `leaks` against the AWS simulator in `tests/lab/aws`. No Kubernetes is
//! involved.

mod accounts;
mod generated;
mod leaks;
mod marks;
mod orphans;
mod targets;
mod volumes;
mod vpc;

use std::collections::{BTreeMap, BTreeSet};

use offramp_tests::api::items;
use offramp_tests::aws::{Aws, Builder, Network, Resource};
use offramp_tests::process::{self, Output};
use serde_json::Value;

struct Account {
    aws: Aws,
    folder: tempfile::TempDir,
}

impl Account {
    async fn new(seed: u64) -> Self {
        Self {
            aws: Aws::start(30.0, seed).await,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// A two-zone EKS VPC, and whatever `extras` adds to it.
    fn cluster<T>(&self, name: &str, extras: impl FnOnce(&mut Builder) -> T) -> (Network, T) {
        let mut state = self.aws.state();
        let mut builder = state.network(name, &format!("fleet_{name}"), 2);
        let extras = extras(&mut builder);
        (builder.network, extras)
    }

    /// A VPC that a user made for the cluster `prod`, and whatever `extras` adds to it.
    fn users_vpc<T>(&self, vpc_tags: &str, extras: impl FnOnce(&mut Builder) -> T) -> (Network, T) {
        let mut state = self.aws.state();
        let mut builder = state.users_network("prod", offramp_tests::aws::tags(vpc_tags));
        let extras = extras(&mut builder);
        (builder.network, extras)
    }

    async fn plan(&self, network: &Network, flags: &str) -> Value {
        let arguments = format!("{} -o json {flags}", network.flags());
        self.teardown(&arguments).await.json()
    }

    async fn delete(&self, network: &Network, flags: &str) -> Output {
        let arguments = format!("{} --yes --timeout 60s {flags}", network.flags());
        self.teardown(&arguments).await
    }

    /// Runs one of offramp's printed commands, with `--yes`.
    async fn follow(&self, command: &Value) -> Output {
        let arguments = command
            .as_str()
            .unwrap()
            .strip_prefix("kubectl offramp teardown ")
            .unwrap();
        self.teardown(&format!("{arguments} --yes --timeout 60s"))
            .await
    }

    fn has(&self, id: &str) -> bool {
        self.aws.state().has(id)
    }

    async fn teardown(&self, arguments: &str) -> Output {
        process::run(self.aws.teardown(self.folder.path(), arguments)).await
    }

    /// The resources that still exist, by id.
    fn live(&self) -> BTreeMap<String, Resource> {
        self.aws
            .state()
            .live()
            .map(|resource| (resource.id.clone(), resource.clone()))
            .collect()
    }

    /// The ids that offramp has changed, or has tried to change.
    fn touched(&self) -> BTreeSet<String> {
        self.aws
            .state()
            .changes
            .iter()
            .map(|call| call.target.clone())
            .collect()
    }
}

/// A resource of a plan, or of a cluster that an audit found.
#[track_caller]
fn entry<'a>(plan: &'a Value, id: &str) -> &'a Value {
    let found = items(&plan["resources"]).iter().find(|it| it["id"] == id);
    found.unwrap_or_else(|| panic!("{id} is not in {plan:#}"))
}

#[track_caller]
fn assert_judged(plan: &Value, id: &str, class: &str, evidence: &str) {
    let entry = entry(plan, id);
    assert!(
        entry["class"] == format!("RESOURCE_CLASS_{class}")
            && entry["evidence"].as_str().unwrap().contains(evidence),
        "expected {class} and {evidence:?}: {entry:#}"
    );
}

/// The cleanup for a resource of a plan, or of a cluster that an audit found.
#[track_caller]
fn cleanup<'a>(plan: &'a Value, id: &str) -> &'a Value {
    let found = items(&plan["cleanups"])
        .iter()
        .find(|it| items(&it["resourceIds"]).contains(&id.into()));
    found.unwrap_or_else(|| panic!("no cleanup has {id}: {plan:#}"))
}
