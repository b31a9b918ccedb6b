//! Judges a soak run by the audit logs of the two API servers.
//!
//! Nothing here reads a record or asks offramp, so a bug in offramp's own reporting cannot hide a failure. The lab must
//! have been started with `Detail::Objects`, which logs the bodies of writes to pods and Machines.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp_tests::apps::is_serving;
use offramp_tests::audit::Write;

use crate::support::*;

const CLUSTER_API: &str = "capi-host";

/// The Service selects by this label.
fn is_withdrawn(pod: &Value) -> bool {
    pod["metadata"]["labels"]["app"].is_null()
}

pub struct Log {
    management: Vec<Write>,
    workload: Vec<Write>,
}

impl Log {
    pub fn read(lab: &Lab) -> Self {
        Self {
            management: lab.management.audited_writes(),
            workload: lab.workload.audited_writes(),
        }
    }

    /// By the Node's name: when Cluster API first asked for its instance to be deleted.
    pub fn deleted_instances(&self) -> BTreeMap<String, Timestamp> {
        let mut deleted = BTreeMap::new();
        for Write { request, .. } in &self.management {
            if request.resource == "labmachines"
                && request.verb == "delete"
                && request.agent == CLUSTER_API
            {
                deleted
                    .entry(format!("{}-{}", request.namespace, request.name))
                    .or_insert(request.time);
            }
        }
        deleted
    }

    /// By the pod's name: its Node.
    fn bindings(&self) -> BTreeMap<&str, &str> {
        let bindings = self
            .workload
            .iter()
            .filter(|write| write.request.resource == "pods/binding");
        bindings
            .map(|write| {
                (
                    write.request.name.as_str(),
                    write.sent["target"]["name"].as_str().unwrap(),
                )
            })
            .collect()
    }

    fn evictions(&self) -> impl Iterator<Item = &Write> {
        self.workload
            .iter()
            .filter(|write| write.request.resource == "pods/eviction")
    }

    /// How many writes took a pod out of its ReplicaSet, which is how a surge begins.
    pub fn isolations(&self) -> usize {
        let hash =
            |write: &Write| write.sent["metadata"]["labels"][marks::surge::HASH_LABEL].clone();
        self.workload
            .iter()
            .filter(|write| hash(write) == marks::surge::ISOLATED_HASH)
            .count()
    }

    pub fn withdrawals(&self) -> usize {
        let patches = self
            .workload
            .iter()
            .filter(|it| it.request.resource == "pods" && it.request.verb == "patch");
        patches.filter(|it| is_withdrawn(&it.result)).count()
    }

    /// Evictions, and what a ReplicaSet deletes when a surge is undone.
    fn departures(&self) -> impl Iterator<Item = &Write> {
        let deletions = self.workload.iter().filter(|Write { request, .. }| {
            request.resource == "pods"
                && request.verb == "delete"
                && request.agent == "kube-controller-manager"
        });
        self.evictions().chain(deletions)
    }

    /// The pods that had been neither evicted nor deleted by their ReplicaSet when their Node's instance was deleted.
    pub fn pods_lost_with_their_instance(&self) -> Vec<&str> {
        let deleted = self.deleted_instances();
        let bindings = self.bindings();
        assert!(!bindings.is_empty(), "the log shows no pod");
        let is_lost = |pod: &str, node: &str| {
            deleted.get(node).is_some_and(|deleted| {
                !self
                    .departures()
                    .any(|Write { request, .. }| request.name == pod && request.time < *deleted)
            })
        };
        bindings
            .into_iter()
            .filter(|(pod, node)| is_lost(pod, node))
            .map(|(pod, _)| pod)
            .collect()
    }

    /// The fewest `web` pods that were Ready, in their Service and not asked to leave, from the first moment at which
    /// all `replicas` were.
    ///
    /// The log shows only that a write took effect between its request and its answer. So that this never makes a false
    /// alarm, a write that adds a pod counts from its request, and one that removes a pod from its answer.
    pub fn fewest_serving(&self, replicas: usize) -> usize {
        let mut changes = Vec::new();
        for Write {
            request,
            answered,
            result,
            ..
        } in &self.workload
        {
            if !request.name.starts_with("web-") {
                continue;
            }
            match (request.resource.as_str(), request.verb.as_str()) {
                ("pods", "patch") if is_withdrawn(result) => {
                    changes.push((*answered, &request.name, false))
                }
                ("pods/status", _) | ("pods", "patch")
                    if is_serving(result) && !is_withdrawn(result) =>
                {
                    changes.push((request.time, &request.name, true))
                }
                ("pods/eviction", _) | ("pods", "delete") => {
                    changes.push((*answered, &request.name, false))
                }
                _ => {}
            }
        }
        changes.sort();

        let mut serving = BTreeSet::new();
        let mut counts = Vec::new();
        for (_, pod, is_ready) in changes {
            if is_ready {
                serving.insert(pod);
            } else {
                serving.remove(pod);
            }
            counts.push(serving.len());
        }
        let once_all_served = counts.into_iter().skip_while(|count| *count < replicas);
        once_all_served
            .min()
            .expect("the log never shows all replicas Ready")
    }

    /// The Machines whose last version is being deleted and still has offramp's hook. A Machine whose finalizer the
    /// test stripped vanished before offramp could take the hook off, so it does not count.
    pub fn deleting_machines_left_with_the_hook(&self) -> Vec<&str> {
        let mut versions: Vec<_> = self
            .management
            .iter()
            .filter(|write| write.result["kind"] == "Machine")
            .collect();
        assert!(!versions.is_empty(), "the log shows no Machine");
        versions.sort_by_key(|write| {
            write.result["metadata"]["resourceVersion"]
                .as_str()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        });
        let stripped: BTreeSet<_> = versions
            .iter()
            .filter(|write| write.sent == json!({"metadata": {"finalizers": null}}))
            .map(|write| name(&write.result))
            .collect();
        let last: BTreeMap<_, _> = versions
            .iter()
            .map(|write| (name(&write.result), &write.result))
            .collect();
        let is_held = |machine: &Value| {
            is_deleting(machine) && machine["metadata"]["annotations"][marks::HOOK].is_string()
        };
        last.into_iter()
            .filter(|(name, machine)| is_held(machine) && !stripped.contains(name))
            .map(|(name, _)| name)
            .collect()
    }

    /// The Nodes that were deleted before Cluster API had asked for their instance to be deleted.
    pub fn nodes_deleted_under_their_instance(&self) -> Vec<&str> {
        let deleted = self.deleted_instances();
        let requests = self.workload.iter().map(|write| &write.request);
        requests
            .filter(|request| request.resource == "nodes" && request.verb == "delete")
            .filter(|request| {
                deleted
                    .get(&request.name)
                    .is_none_or(|deleted| request.time < *deleted)
            })
            .map(|request| request.name.as_str())
            .collect()
    }

    pub fn nodes_drained_by_cluster_api(&self) -> BTreeSet<String> {
        let bindings = self.bindings();
        let evictions = self
            .evictions()
            .filter(|write| write.request.agent == CLUSTER_API);
        evictions
            .map(|write| bindings[write.request.name.as_str()].to_owned())
            .collect()
    }
}
