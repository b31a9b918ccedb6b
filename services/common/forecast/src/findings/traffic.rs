//! The workloads whose move may drop requests. A server may wait by itself before it stops listening, and nothing shows
//! that. So these are notes, and no findings.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use offramp::drain::v1::SurgeMode;
use offramp::text;
use offramp_disruption::pod;
use offramp_disruption::remedies::Reader;
use offramp_disruption::withdrawal::{Exposed, LabelRule};

use crate::{Model, NodeId, PodId};

const MAX_NOTES: usize = 1000;
const SERVICES_SHOWN: usize = 2;

/// What decides on a withdrawal, besides the snapshot.
pub struct WithdrawalTerms {
    /// For Deployments that have none of their own.
    pub wait: Duration,
    /// The error says why they are unknown.
    pub rules: Result<Vec<LabelRule>, String>,
}

/// One sentence and its remedy for each workload, by name.
pub fn dropped_requests(model: &Model, nodes: &[NodeId], terms: &WithdrawalTerms) -> Vec<String> {
    let snapshot = model.snapshot;
    let (mut judged, mut notes, mut rules) = (HashSet::new(), BTreeMap::new(), HashMap::new());
    for pod in nodes.iter().flat_map(|node| model.movers(*node)) {
        let (trimmed, identity) = (model.pods[pod].trimmed, model.identity(pod));
        let surges = model.pods[pod].surge == Some(SurgeMode::Always);
        let (Some(owner), Some(routes)) =
            (model.owner(pod), snapshot.routes.get(&identity.namespace))
        else {
            continue;
        };
        if !judged.insert((trimmed.owner, trimmed.identity, surges)) {
            continue;
        }
        let shutdown = &snapshot.shutdowns[trimmed.shutdown];
        let own = model.deployment(pod);
        let wait = own.and_then(|it| it.withdraw_wait).unwrap_or(terms.wait);
        let Ok(exposed) = Exposed::find(&identity.labels, &shutdown.containers, routes, wait)
        else {
            continue;
        };
        let why = match model.check_surge(pod) {
            Err(why) => format!("it cannot surge: {why}"),
            Ok(_) if !surges && own.is_some_and(|it| it.mode == Some(SurgeMode::Always)) => {
                "it surges only where offramp does the drain".to_owned()
            }
            Ok(_) if !surges => "its surge mode is not always".to_owned(),
            Ok(_) => {
                let rules = rules.entry(&identity.namespace).or_insert_with(|| {
                    let labels = snapshot.namespace_labels.get(&identity.namespace).cloned();
                    let all = terms.rules.as_ref().map_err(String::clone)?;
                    Ok(LabelRule::in_namespace(
                        all,
                        &identity.namespace,
                        labels.unwrap_or_default(),
                    ))
                });
                match check_withdrawal(model, pod, &exposed, rules) {
                    Ok(()) => continue,
                    Err(why) => format!("it cannot be withdrawn: {why}"),
                }
            }
        };
        let workload = pod::top_owner(owner.workload.clone(), &identity.labels);
        let services = text::capped_list(&exposed.services(), SERVICES_SHOWN);
        let facts = text::escape_backticks(&format!(
            "Requests to {services} may fail when {workload} moves, because {why}"
        ));
        let remedy = exposed.remedy(
            Some(&workload).filter(|_| !owner.is_operator),
            shutdown.grace,
        );
        let note = format!("{facts}. {}", Reader::AtWorkloadCluster.offer(&[remedy]));
        notes.entry(workload.to_string()).or_insert(note);
    }
    let more = notes.len().saturating_sub(MAX_NOTES);
    let rest = (more > 0).then(|| {
        format!(
            "Requests may fail for {}.",
            text::count(more, "other workload")
        )
    });
    notes.into_values().take(MAX_NOTES).chain(rest).collect()
}

fn check_withdrawal(
    model: &Model,
    pod: PodId,
    exposed: &Exposed,
    rules: &Result<Vec<LabelRule>, String>,
) -> Result<(), String> {
    exposed.check()?;
    let budgets = model.snapshot.budgets.iter().map(|it| &it.0);
    let budgets =
        Vec::from_iter(budgets.filter(|it| it.object.namespace == model.identity(pod).namespace));
    exposed
        .labels_to_remove(&budgets, rules.as_ref().map_err(String::clone)?)
        .map(drop)
}
