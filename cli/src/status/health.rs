//! Whether each installation of offramp works: it has a leader, and each of its programs has a Pod.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use serde::Serialize;

use crate::removals::Sources;
use crate::source::Source;

#[derive(Default, Serialize)]
pub(super) struct Installation {
    pub namespace: String,
    healthy: bool,
    leader: Option<String>,
    programs: Vec<Program>,
}

#[derive(Serialize)]
struct Program {
    name: String,
    available: i32,
    replicas: i32,
}

/// One for each namespace that has offramp's Lease or Deployments. None if their health cannot be known, because the
/// Leases could not be listed or the watch of the Deployments has failed.
pub(super) fn installations(
    sources: &Sources,
    deployments: &Source<Deployment>,
) -> Option<Vec<Installation>> {
    if !sources.leaders.is_complete || deployments.check_watch().is_err() {
        return None;
    }
    let mut by_namespace = BTreeMap::<String, Installation>::new();
    for (namespace, leader) in sources.leaders.by_namespace() {
        by_namespace.entry(namespace).or_default().leader = leader;
    }
    for deployment in deployments.objects() {
        let (spec, status) = (deployment.spec.as_ref(), deployment.status.as_ref());
        let program = Program {
            name: deployment.name_any(),
            available: status.and_then(|it| it.available_replicas).unwrap_or(0),
            replicas: spec.and_then(|it| it.replicas).unwrap_or(1),
        };
        let namespace = deployment.namespace().unwrap_or_default();
        by_namespace
            .entry(namespace)
            .or_default()
            .programs
            .push(program);
    }
    let judge = |(namespace, found): (String, Installation)| Installation {
        namespace,
        healthy: found.leader.is_some() && found.programs.iter().all(|it| it.available > 0),
        ..found
    };
    Some(by_namespace.into_iter().map(judge).collect())
}

impl Installation {
    pub(super) fn describe(&self) -> String {
        let health = if self.healthy {
            "healthy"
        } else {
            "NOT healthy"
        };
        let mut findings = vec![match &self.leader {
            Some(leader) => format!("{leader} leads"),
            None => "no orchestrator leads, so its hooks hold every deletion".to_owned(),
        }];
        let short = self
            .programs
            .iter()
            .filter(|it| it.available < it.replicas.max(1));
        findings.extend(short.map(|it| {
            format!(
                "{} has {} of {} Pods available",
                it.name, it.available, it.replicas
            )
        }));
        format!("{health}; {}", findings.join("; "))
    }
}
