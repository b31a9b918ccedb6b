//! The next hold of one Node, for every step that needs no turn. `turns` has the way from Waiting to Draining.

use offramp::drain::v1::HoldStage::*;
use offramp::drain::v1::{Hold, HoldStage, NodeState};
use offramp_kinds::marks::maintenance::released;
use offramp_kinds::time;

use super::commands::{Command, Commands, HEARTBEAT, SIGN_OF_REBOOT_WITHIN};
use super::member::Member;
use super::pool::Pool;
use super::{Context, Goal};

impl Context<'_> {
    /// `hold`, as this run writes it at another stage.
    pub(super) fn at(&self, stage: HoldStage, hold: &Hold) -> Hold {
        Hold {
            stage: stage.into(),
            stage_time: Some(time::to_proto(self.clock.now())),
            runner: self.spec.runner.clone(),
            scope: self.spec.scope.clone(),
            cluster: self.spec.cluster_name(),
            alive_time: None,
            ..hold.clone()
        }
    }

    /// What the Node does from here on counts for this run's task.
    fn drained(&self, stage: HoldStage, hold: &Hold, node: &NodeState) -> Hold {
        Hold {
            task: self.spec.task.clone(),
            boot_id: node.boot_id.clone(),
            until_released: self.spec.is_until_released(),
            mid_drain: false,
            ..self.at(stage, hold)
        }
    }
}

/// None if the hold is to stay as it is.
pub(super) fn next(
    member: &Member,
    pool: &Pool,
    commands: &Commands,
    context: &Context,
) -> Option<Hold> {
    let (spec, node, now) = (context.spec, member.node(), context.clock.now());
    let command = commands.of(&node.name);
    let fresh = || Hold {
        task: spec.task.clone(),
        newest_node_time: pool.newest_node_time().map(time::to_proto),
        ..Hold::default()
    };
    if pool.is_to_enrol(member, spec) {
        return (context.goal == Goal::Run).then(|| context.at(Waiting, &fresh()));
    }
    let Some(hold) = member.hold(&spec.name) else {
        // It has registered anew, without our marks, and takes over its namesake's slot.
        let old = &pool.absent().get(&node.name)?.hold;
        let is_maintained = command == Some(&Command::Succeeded) && !spec.until_rebooted;
        let skipped = match old.stage() {
            Settling => old.skipped,
            _ => released(old, node, now).skipped && !is_maintained,
        };
        let Hold {
            task,
            newest_node_time,
            ..
        } = fresh();
        return Some(context.at(
            Settling,
            &Hold {
                task,
                newest_node_time,
                skipped,
                mid_drain: false,
                ..old.clone()
            },
        ));
    };
    match hold.stage() {
        Waiting | Claimed if node.leaving => Some(context.at(
            Done,
            &Hold {
                skipped: true,
                ..hold.clone()
            },
        )),
        Waiting if !node.selected => Some(Hold::default()),
        stage if stage.is_out() && node.leaving => {
            Some(context.at(Settling, &released(hold, node, now)))
        }
        // Without the taint, pods may have come back.
        Emptied | Drained if !node.tainted => Some(context.at(Draining, hold)),
        Draining | Emptied if !node.cordoned || !node.tainted => Some(hold.clone()),
        Draining => while_draining(member, hold, context),
        Emptied => {
            let waited = hold
                .stage_time
                .and_then(time::from_proto)
                .map(|since| time::elapsed(since, now));
            let is_due =
                context.goal == Goal::Run && waited.is_none_or(|it| it >= spec.load_balancer_wait);
            is_due.then(|| context.drained(Drained, hold, node))
        }
        Drained | Running | Rebooting => while_drained(node, hold, command, context)
            .or_else(|| (!node.cordoned || !node.tainted).then(|| hold.clone())),
        Settling => {
            let is_back =
                (node.ready || node.leaving) && !matches!(command, Some(Command::Running { .. }));
            let done = Hold {
                moved: Vec::new(),
                mid_drain: false,
                ..context.at(Done, hold)
            };
            (is_back && member.work()?.has_settled()).then_some(done)
        }
        Unspecified | Waiting | Claimed | Done | Complete => None,
    }
}

/// The moved pods go on record before the first eviction, so that any run can wait for them.
fn while_draining(member: &Member, hold: &Hold, context: &Context) -> Option<Hold> {
    let work = member.work()?;
    if !hold.mid_drain {
        return Some(Hold {
            moved: work.moved()?.to_vec(),
            mid_drain: true,
            ..hold.clone()
        });
    }
    let stage = if context.spec.load_balancer_wait.is_zero() {
        Drained
    } else {
        Emptied
    };
    work.is_empty()
        .then(|| context.drained(stage, hold, member.node()))
}

fn while_drained(
    node: &NodeState,
    hold: &Hold,
    command: Option<&Command>,
    context: &Context,
) -> Option<Hold> {
    let (spec, may_begin) = (context.spec, context.goal == Goal::Run);
    let has_rebooted = node.boot_id != hold.boot_id;
    let back = || context.at(Settling, hold);
    let again = || context.drained(Drained, hold, node);
    // An earlier run's command may have started a reboot that does not show yet.
    let is_not_rebooting =
        !spec.until_rebooted || (node.ready && context.clock.uptime() >= SIGN_OF_REBOOT_WITHIN);
    match (hold.stage(), command) {
        // Somebody may be at work on the Node for another request.
        (Drained, None) if spec.has_command => (may_begin && node.drained_for == spec.name)
            .then(|| context.drained(Running, hold, node)),
        (Drained, None)
            if !spec.is_same_task(hold) || hold.until_released == spec.until_rebooted =>
        {
            may_begin.then(again)
        }
        (Drained, None) => (spec.until_rebooted && has_rebooted).then(back),
        (Running, Some(Command::Succeeded)) if spec.until_rebooted && !has_rebooted => {
            Some(context.at(Rebooting, hold))
        }
        (Running, Some(Command::Succeeded)) => Some(back()),
        // The next run then repeats the command at once.
        (Running, Some(Command::Failed(_))) => Some(again()),
        (Running, None) if spec.until_rebooted && has_rebooted => Some(back()),
        (Running, None) => {
            (hold.runner != spec.runner && may_begin && is_not_rebooting).then(again)
        }
        (Rebooting, _) if has_rebooted => Some(back()),
        (Rebooting, _) => (!spec.is_same_task(hold) && may_begin && is_not_rebooting).then(again),
        _ => None,
    }
}

/// Says that the command still runs. A run that has been taken over goes on saying so.
pub(super) fn heartbeat(member: &Member, commands: &Commands, context: &Context) -> Option<Hold> {
    let (hold, now) = (member.hold(&context.spec.name)?, context.clock.now());
    let last = time::from_proto(hold.alive_time.or(hold.stage_time)?)?;
    let is_running = hold.stage() == Running
        && matches!(commands.of(member.name()), Some(Command::Running { .. }));
    (is_running && time::elapsed(last, now) >= HEARTBEAT).then(|| Hold {
        alive_time: Some(time::to_proto(now)),
        ..hold.clone()
    })
}

/// Holds are cleared one Node at a time. A run that found only some of them would repeat the other Nodes, so one Node
/// first says that all are done.
pub(super) fn completion(pool: &Pool, context: &Context) -> Option<(String, Hold)> {
    let spec = context.spec;
    let has_work = |it: &Member| {
        it.is_being_marked()
            || pool.is_to_enrol(it, spec)
            || it.hold(&spec.name).is_some_and(|it| it.stage() < Done)
    };
    if !pool.absent().is_empty() || pool.members().any(has_work) {
        return None;
    }
    let (member, hold) = pool
        .members()
        .filter(|it| it.may_be_marked(context.clock))
        .find_map(|it| Some((it, it.hold(&spec.name)?)))?;
    Some((
        member.name().to_owned(),
        Hold {
            task: spec.task.clone(),
            ..context.at(Complete, hold)
        },
    ))
}
