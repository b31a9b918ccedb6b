//! The answer of `check` as data. Pipelines depend on it: fields are only ever added, and none is left out for
//! being empty, false or zero.

use offramp::scale_planner::v1::{
    self as api, Cause, CheckRequest, CheckResponse, Estimate, Rollout, Severity,
};
use offramp::{BlockerReason, Failure, ObjectRef, text};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Report {
    /// The worst of the clusters'.
    pub result: Outcome,
    pub clusters: Vec<ClusterReport>,
}

/// From best to worst.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Outcome {
    Clean,
    Hurts,
    Blocks,
    #[default]
    NotChecked,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClusterReport {
    /// Empty for the kubeconfig's own cluster.
    pub cluster: String,
    pub machine_deployment: String,
    pub control_plane: bool,
    pub result: Outcome,
    pub node_count: u32,
    pub blocked_node_count: u32,
    pub blocks: u32,
    pub hurts: u32,
    pub accepted: u32,
    pub rehearsed_count: u32,
    pub unrehearsed_count: u32,
    pub rollout: Option<Rollout>,
    pub estimate: Option<Estimate>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    /// What could not be checked, and why.
    pub errors: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Finding {
    pub severity: Outcome,
    pub cause: String,
    /// The blocker that a drain shows for it. Empty if it holds no drain.
    pub reason: String,
    pub workload: ObjectRef,
    pub related: Vec<ObjectRef>,
    pub message: String,
    pub remedy: String,
    pub nodes: Vec<String>,
    pub node_count: u32,
    pub pods: Vec<String>,
    pub pod_count: u32,
    pub surge_cures: bool,
    pub about_surge: String,
    pub doubt: String,
    pub accepted: bool,
}

impl Report {
    pub(super) fn new(clusters: Vec<ClusterReport>) -> Self {
        let worst = clusters.iter().map(|cluster| cluster.result).max();
        Self {
            result: worst.unwrap_or_default(),
            clusters,
        }
    }
}

impl ClusterReport {
    pub(super) fn new(request: &CheckRequest, answer: Result<CheckResponse, Failure>) -> Self {
        let answer = answer.unwrap_or_else(|failure| {
            let error = match failure.remedy.as_str() {
                "" => failure.message,
                remedy => format!("{}. {remedy}", failure.message.trim_end_matches('.')),
            };
            CheckResponse {
                unchecked: vec![error],
                ..CheckResponse::default()
            }
        });
        let result = if !answer.unchecked.is_empty() {
            Outcome::NotChecked
        } else if answer.blocks > 0 {
            Outcome::Blocks
        } else if answer.hurts > 0 {
            Outcome::Hurts
        } else {
            Outcome::Clean
        };
        Self {
            cluster: request
                .cluster
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
            machine_deployment: request.machine_deployment.clone(),
            control_plane: request.control_plane,
            result,
            node_count: answer.node_count,
            blocked_node_count: answer.blocked_node_count,
            blocks: answer.blocks,
            hurts: answer.hurts,
            accepted: answer.accepted,
            rehearsed_count: answer.rehearsed_count,
            unrehearsed_count: answer.unrehearsed_count,
            rollout: answer.rollout,
            estimate: answer.estimate,
            findings: answer.findings.into_iter().map(Finding::from).collect(),
            notes: answer.notes,
            errors: answer.unchecked,
        }
    }
}

impl From<api::Finding> for Finding {
    fn from(finding: api::Finding) -> Self {
        Self {
            severity: match finding.severity() {
                Severity::Hurts => Outcome::Hurts,
                Severity::Blocks | Severity::Unspecified => Outcome::Blocks,
            },
            cause: name_of(finding.cause()),
            reason: match finding.reason() {
                BlockerReason::Unspecified => String::new(),
                reason => reason.label(),
            },
            workload: finding.workload.unwrap_or_default(),
            related: finding.related,
            message: finding.message,
            remedy: finding.remedy,
            nodes: finding.nodes,
            node_count: finding.node_count,
            pods: finding.pods,
            pod_count: finding.pod_count,
            surge_cures: finding.surge_cures,
            about_surge: finding.about_surge,
            doubt: finding.doubt,
            accepted: finding.accepted,
        }
    }
}

fn name_of(cause: Cause) -> String {
    match cause {
        // The service is newer than this program.
        Cause::Unspecified => "Other".to_owned(),
        known => text::pascal_case(known.as_str_name().trim_start_matches("CAUSE_")),
    }
}
