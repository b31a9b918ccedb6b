//! What has to be read for a pod before surge can be decided. With surge off, that is its Deployment alone,
//! unless a budget holds it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use offramp_disruption::pod;
use offramp_kinds::{is_deleting, marks::surge};

use super::deployment_pods::creation_failure;
use super::start::Need;
use super::uncontrolled::is_uncontrolled;
use crate::decide::Situation;
use crate::read::{Key, Wanted};

/// The pod's Deployment, going by the name of the pod's owner. The UIDs are checked before the pod is patched.
pub(super) fn deployment_key(pod: &Pod) -> Option<Key> {
    let owner = pod::workload(pod).filter(|owner| owner.kind == "Deployment")?;
    let has_replica_set = pod::controller(pod)
        .is_some_and(|owner| owner.kind == "ReplicaSet" && pod::group(owner) == "apps");
    (has_replica_set || surge::is_isolated(pod)).then_some((owner.namespace, owner.name))
}

impl Situation<'_> {
    pub(crate) fn wanted_for(&self, pod: &Pod) -> BTreeSet<Wanted> {
        // Any pod may have to wait until one of these has its controller.
        let uncontrolled = self.observed.pods.iter().filter(|it| is_uncontrolled(it));
        let keys = uncontrolled.filter_map(|it| deployment_key(it));
        let mut wanted: BTreeSet<_> = keys.map(Wanted::Deployment).collect();
        // Even where surge is ruled out, a held pod's remedy depends on its Deployment.
        let is_of_no_use = self.policy.surge.is_ruled_out && !self.is_held(pod);
        let is_settled = is_of_no_use || is_deleting(pod) || pod::is_finished(pod);
        let Some(key) = deployment_key(pod).filter(|_| !is_settled) else {
            return wanted;
        };
        wanted.insert(Wanted::Deployment(key.clone()));
        // Only a quota makes it matter how many pods are stopping.
        let lacks_pod = self
            .deployment_of(pod)
            .is_ok_and(|it| creation_failure(it).is_some());
        if lacks_pod || self.undone_surges_on_node(pod).next().is_some() {
            wanted.insert(Wanted::Isolated(key.clone()));
        }
        if surge::is_isolated(pod) {
            wanted.insert(Wanted::Pods(key));
            wanted.extend(self.wanted_to_withdraw(pod));
            return wanted;
        }
        let may_surge = matches!(self.need_for_surge(pod), Ok(Need::Now | Need::IfHeld));
        if may_surge {
            wanted.insert(Wanted::Pods(key.clone()));
        }
        // Somebody may answer the blocker of a held pod by annotating its Deployment, so that is watched even with
        // surge off.
        if may_surge || self.is_held(pod) {
            let namespace = pod::namespace(pod);
            wanted.insert(Wanted::Changes(key));
            wanted.insert(Wanted::HashSelectors(namespace.to_owned()));
            let claims = pod::named_claims(pod);
            wanted.extend(claims.map(|claim| Wanted::Claim((namespace.to_owned(), claim))));
        }
        wanted
    }
}
