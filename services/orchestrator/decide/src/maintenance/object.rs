//! Reading a NodeMaintenance. A setting that cannot be understood takes no Node out.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use offramp::drain::v1::{DrainOptions, NodeSelection};
use offramp::{Blocker, BlockerReason};
use offramp_kinds::capi::{self, Cluster};
use offramp_kinds::marks::pace::{Limit, Pace, Windows};
use offramp_kinds::marks::{self, maintenance::GONE_NODES, surge};
use offramp_kinds::records::{NodeMaintenance, Until};
use offramp_kinds::{kubectl, reference, time};
use serde_json::json;

use super::{Goal, Spec};

/// `selector` is the object's, in kubectl's syntax. Also returns the obstacles.
pub fn read_object(
    object: &NodeMaintenance,
    selector: String,
    cluster: Option<&Cluster>,
    now: Timestamp,
) -> (Spec, Goal, Vec<Blocker>) {
    let (asked, subject) = (&object.spec, reference(object));
    let mut obstacles = Vec::new();
    let limit = asked.max_unavailable.as_ref().map(|it| match it {
        IntOrString::Int(count) => count.to_string(),
        IntOrString::String(text) => text.clone(),
    });
    let limit = field(
        object,
        "maxUnavailable",
        &limit,
        Limit::parse,
        &mut obstacles,
    );
    let windows = field(
        object,
        "window",
        &asked.window,
        Windows::parse,
        &mut obstacles,
    );
    let surge = field(
        object,
        "surge",
        &asked.surge,
        surge::parse_mode,
        &mut obstacles,
    );
    let wait = field(
        object,
        "loadBalancerWait",
        &asked.load_balancer_wait,
        time::parse_duration,
        &mut obstacles,
    );

    let pace = cluster.map(Pace::of).unwrap_or_default();
    obstacles.extend(pace.invalid);
    for (name, windows) in [
        ("the window", windows),
        ("the Cluster's drain window", pace.windows),
    ] {
        let closed = windows.and_then(|it| it.describe_if_closed(name, now));
        obstacles.extend(closed.map(|it| {
            Blocker::passing(BlockerReason::WindowClosed, subject.clone(), it).with_remedy("Wait.")
        }));
    }
    let resume = || {
        format!(
            "Let it go on: {}",
            kubectl::patch(&subject, &json!({"spec": {"paused": false}}))
        )
    };
    let paused_by = match cluster.filter(|it| it.spec.paused) {
        Some(cluster) => Some((reference(cluster), capi::unpause_remedy(cluster))),
        None => asked.paused.then(|| (subject.clone(), resume())),
    };
    let goal = if paused_by.is_some() {
        Goal::Pause
    } else {
        Goal::Run
    };
    obstacles.extend(paused_by.map(|(it, remedy)| {
        Blocker::lasting(BlockerReason::Paused, it, "it is paused").with_remedy(remedy)
    }));

    let gone_nodes = object
        .annotations()
        .get(GONE_NODES)
        .into_iter()
        .flat_map(|it| it.split(','));
    let wait_of_cluster = || marks::duration(cluster?, marks::LOAD_BALANCER_WAIT).ok()?;
    let spec = Spec {
        name: object.request_name(),
        subject,
        task: object.uid().unwrap_or_default(),
        runner: String::new(),
        scope: String::new(),
        cluster: object.cluster_ref(),
        selection: NodeSelection {
            names: asked.nodes.clone(),
            selector,
        },
        limit: limit.unwrap_or(Limit::Drains(1)),
        until_rebooted: asked.until == Some(Until::Rebooted),
        has_command: false,
        options: DrainOptions {
            allow_pods_without_controller: asked.force,
            allow_local_data_loss: asked.delete_empty_dir_data,
            surge: surge.unwrap_or_default().into(),
            ..DrainOptions::default()
        },
        load_balancer_wait: wait.or_else(wait_of_cluster).unwrap_or_default(),
        gone_nodes: gone_nodes
            .map(|it| it.trim().to_owned())
            .filter(|it| !it.is_empty())
            .collect(),
    };
    (spec, goal, obstacles)
}

fn field<T>(
    object: &NodeMaintenance,
    name: &str,
    text: &Option<String>,
    parse: fn(&str) -> Result<T, String>,
    obstacles: &mut Vec<Blocker>,
) -> Option<T> {
    let parsed = parse(text.as_ref()?);
    if let Err(problem) = &parsed {
        let message = format!("spec.{name}: {problem}; no Node is taken out until it is corrected");
        let remedy = format!(
            "Correct it: {}",
            kubectl::on_object("edit", &reference(object), &[])
        );
        obstacles.push(
            Blocker::lasting(
                BlockerReason::InvalidConfiguration,
                reference(object),
                message,
            )
            .with_remedy(remedy),
        );
    }
    parsed.ok()
}
