//! What a maintenance waits for, in words.

use offramp::BlockerReason::*;
use offramp::drain::v1::{Hold, HoldStage};
use offramp::{Blocker, ErrorReason, Failure, ObjectRef};
use offramp_kinds::marks::maintenance::{DRAINED, GONE_NODES, REMOVAL_REQUEST};
use offramp_kinds::{kubectl, time};
use serde_json::json;

use super::commands::{Command, Commands};
use super::member::Member;
use super::pool::Pool;
use super::turns::Turns;
use super::{Context, Spec};

fn node_ref(name: &str) -> ObjectRef {
    ObjectRef::named("Node", name)
}

pub(super) fn of_failure(failure: &Failure, object: ObjectRef, spec: &Spec) -> Blocker {
    let blocker = failure.to_blocker(object);
    let lacks_right = matches!(
        failure.reason,
        ErrorReason::MissingPermission | ErrorReason::CallerNotAllowed
    );
    match lacks_right && spec.is_object() && spec.cluster.is_none() {
        true => blocker.with_remedy("If the Nodes are a Cluster's, create it anew with spec.cluster. \
             If they are those of offramp's own cluster, set drainManagementCluster=true in the chart's values."),
        false => blocker,
    }
}

pub(super) fn of_pool(
    pool: &Pool,
    commands: &Commands,
    turns: &Turns,
    context: &Context,
) -> Vec<Blocker> {
    let spec = context.spec;
    let mut blockers = Vec::new();
    if let Some(missing) = pool.missing(spec) {
        let remedy = "Nothing was changed. Compare it with the cluster's Nodes. \
                      To select others, create another NodeMaintenance.";
        blockers.push(
            Blocker::lasting(InvalidConfiguration, spec.subject.clone(), missing)
                .with_remedy(remedy),
        );
    }
    for member in pool.members() {
        let failure = member.failure().or_else(|| member.work()?.failure());
        // The next listing shows that the Node has gone.
        let failure = failure.filter(|it| it.reason != ErrorReason::NodeNotFound);
        blockers.extend(failure.map(|it| of_failure(it, node_ref(member.name()), spec)));
        if let Some(hold) = member.hold(&spec.name).filter(|it| it.stage().is_active()) {
            blockers.extend(of_member(member, hold, commands.of(member.name()), spec));
        }
    }
    for (node, how) in commands.failures() {
        let remedy = format!(
            "Correct the cause, and run the same command again. With another command, --name {} keeps what is done. \
             To give the Node back as it is: {}",
            spec.name,
            spec.restore_command(&[node])
        );
        blockers.push(
            Blocker::lasting(CommandFailed, node_ref(node), format!("the command {how}"))
                .with_remedy(remedy),
        );
    }
    if pool.is_listed() {
        let absent = pool
            .absent()
            .iter()
            .filter(|(name, _)| pool.member(name).is_none());
        blockers.extend(absent.map(|(name, it)| of_absent(name, &it.hold, spec)));
    }
    blockers.extend(
        turns
            .in_the_way
            .iter()
            .filter_map(|name| Some(of_unavailable(pool.member(name)?, spec))),
    );
    blockers.extend(turns.queued.iter().map(|name| {
        let remedy = "Wait. To see what has the slots: `kubectl offramp why`";
        Blocker::passing(
            Queued,
            node_ref(name),
            "the Node waits for a slot within its Cluster's limit",
        )
        .with_remedy(remedy)
    }));
    blockers
}

fn of_member(member: &Member, hold: &Hold, command: Option<&Command>, spec: &Spec) -> Vec<Blocker> {
    let node = member.node();
    let restore = spec.restore_command(&[&node.name]);
    let waiting = |reason, message: &str| {
        Blocker::passing(reason, node_ref(&node.name), message).with_since(hold.stage_time)
    };
    let not_back = |message: &str| {
        waiting(NodeNotBack, message).with_remedy(format!(
            "Wait, or look at the machine. To give the Node back as it is: {restore}"
        ))
    };
    let reboot = if node.ready {
        "has not rebooted yet"
    } else {
        "is down, and has not come back yet"
    };
    let blocker = match (hold.stage(), command) {
        (_, Some(Command::Failed(_))) | (HoldStage::Claimed, _) => return Vec::new(),
        (_, Some(Command::Running { .. })) => not_back("the command is still running"),
        (HoldStage::Settling, _) if !node.ready && !node.leaving => waiting(
            NodeNotBack,
            "the Node has been given back, and is not Ready",
        )
        .with_remedy("Wait, or check its kubelet."),
        (HoldStage::Draining | HoldStage::Settling, _) => {
            let found = member
                .work()
                .map(|it| it.blockers(node_ref(&node.name)))
                .unwrap_or_default();
            return found
                .into_iter()
                .map(|it| of_drain(it, &node.name, spec))
                .collect();
        }
        (HoldStage::Emptied, _) => {
            let message = format!(
                "load balancers get {} to drop the empty Node",
                time::brief(spec.load_balancer_wait)
            );
            waiting(LoadBalancerWait, &message).with_remedy("Wait.")
        }
        (HoldStage::Drained, _) if node.drained_for != spec.name && !hold.until_released => {
            let (holder, cure) = of_holder(&node.drained_for, spec);
            waiting(NodeUnavailable, &format!("{holder}, and goes first"))
                .with_remedy(format!("Wait, or {cure}"))
        }
        (HoldStage::Drained, _) if spec.has_command => return Vec::new(),
        (HoldStage::Drained, _) if spec.until_rebooted => {
            not_back(&format!("the Node has the label {DRAINED}, and {reboot}"))
        }
        (HoldStage::Drained, _) => {
            let held = Blocker {
                waiting_can_help: false,
                ..waiting(
                    Held,
                    "the Node is drained, and stays out until it is released",
                )
            };
            held.with_remedy(format!("When the work on it is done: {restore}"))
        }
        (_, Some(Command::InDoubt { how, .. })) => not_back(&format!(
            "the command {how}, as it may in a reboot; the Node {reboot}"
        )),
        (HoldStage::Running, None) if hold.runner != spec.runner => {
            let unless = if spec.until_rebooted {
                " or the Node reboots"
            } else {
                ""
            };
            not_back(&format!(
                "an earlier run started the command, which is repeated unless that run is still at work{unless}"
            ))
        }
        (HoldStage::Rebooting, _) => {
            not_back(&format!("the command has succeeded, and the Node {reboot}"))
        }
        _ => return Vec::new(),
    };
    vec![blocker]
}

/// Drain's own remedies for these two name the flags of the command line.
fn of_drain(blocker: Blocker, node: &str, spec: &Spec) -> Blocker {
    let allow = |field: &str| kubectl::patch(&spec.subject, &json!({"spec": {field: true}}));
    let blocker = match blocker.reason() {
        PodWithoutController if spec.is_object() => {
            blocker.with_remedy(format!("Move it yourself, or lose it: {}", allow("force")))
        }
        PodWithLocalData if spec.is_object() => blocker.with_remedy(format!(
            "Save the data, then: {}",
            allow("deleteEmptyDirData")
        )),
        _ => blocker,
    };
    blocker.with_causes([node_ref(node)])
}

fn of_absent(name: &str, hold: &Hold, spec: &Spec) -> Blocker {
    let gone = format!(
        "{GONE_NODES}={}",
        [&spec.gone_nodes[..], &[name.to_owned()]]
            .concat()
            .join(",")
    );
    let remedy = match spec.is_object() {
        true => format!(
            "Wait. If it is gone for good: {}",
            kubectl::annotate(&spec.subject, &[&gone])
        ),
        false => {
            "Wait, or stop and run the same command again, which goes on without it.".to_owned()
        }
    };
    let message =
        "the Node was deleted while it was out, and keeps its slot until it registers again";
    Blocker::passing(NodeNotBack, node_ref(name), message)
        .with_since(hold.stage_time)
        .with_remedy(remedy)
}

/// Who has a Node, and how to end that. A NodeMaintenance that is restored by name would only mark its Nodes again.
fn of_holder(other: &str, spec: &Spec) -> (String, String) {
    match other.contains('/') {
        _ if other == REMOVAL_REQUEST => (
            "a rollout has taken the Node out".to_owned(),
            "pause the rollout.".to_owned(),
        ),
        true => (
            format!("NodeMaintenance {other} has the Node"),
            "finish or delete that.".to_owned(),
        ),
        false => (
            format!("the maintenance {other} has the Node"),
            format!("end that: {}", spec.restore_command(&["--name", other])),
        ),
    }
}

fn of_unavailable(member: &Member, spec: &Spec) -> Blocker {
    let node = member.node();
    let holder = node.holds.iter().find(|(_, it)| it.stage().is_active());
    let (why, cure) = match holder {
        Some((other, _)) => of_holder(other, spec),
        None if !node.ready => (
            "it is not Ready".to_owned(),
            "repair or remove it.".to_owned(),
        ),
        None if node.leaving => (
            "it is being removed".to_owned(),
            "raise the limit.".to_owned(),
        ),
        None => (
            "somebody else has cordoned it".to_owned(),
            format!(
                "uncordon it: {}",
                kubectl::command(&["uncordon", &node.name])
            ),
        ),
    };
    let message = match node.control_plane {
        true => format!("{why}, so the next Node waits; the control plane goes one at a time"),
        false => format!("{why}, so it counts against the limit, and the next Node waits"),
    };
    Blocker::passing(NodeUnavailable, node_ref(&node.name), message)
        .with_remedy(format!("Wait, or {cure}"))
}
