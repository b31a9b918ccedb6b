//! The user's command for each drained Node, and whether it has succeeded.
//!
//! A reboot cuts `ssh` off, so the command then fails or hangs. Where a reboot is awaited, the boot id has the last word.

use std::collections::BTreeMap;
use std::time::Duration;

use offramp::drain::v1::HoldStage;

use super::member::Member;
use super::{Action, Call, Context, Goal, Lane, News, Spec};
use crate::Clock;

/// A Node that goes down still looks Ready for most of a minute. One that does so for this long is not rebooting.
pub(super) const SIGN_OF_REBOOT_WITHIN: Duration = Duration::from_secs(120);
/// How often a running command's hold is renewed.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(8);
/// How long a new run watches an earlier one's command for a heartbeat, before it writes anything.
pub(super) const WATCH_FOR_HEARTBEAT: Duration = Duration::from_secs(25);
/// How long a command may go on after its Node has rebooted.
const LONGEST_HANG: Duration = Duration::from_secs(60);

/// By Node. A command can outlast its Node, so these are apart from the pool. The times are uptimes.
#[derive(Default)]
pub(super) struct Commands(BTreeMap<String, Command>);

#[derive(Debug, PartialEq)]
pub(super) enum Command {
    Running {
        rebooted_at: Option<Duration>,
    },
    Succeeded,
    /// It has failed, unless the Node reboots.
    InDoubt {
        how: String,
        since: Duration,
    },
    Failed(String),
}

impl Commands {
    /// A command starts only once its Node says so, and at most once in a run.
    pub(super) fn step(
        &mut self,
        member: &Member,
        context: &Context,
        actions: &mut Vec<Action>,
        news: &mut Vec<News>,
    ) {
        let (spec, node, uptime) = (context.spec, member.node(), context.clock.uptime());
        let Some(hold) = member.hold(&spec.name) else {
            return;
        };
        let lane = || Lane::Command(node.name.clone());
        let has_rebooted = spec.until_rebooted && node.boot_id != hold.boot_id;
        let Some(command) = self.0.get_mut(&node.name) else {
            let is_own = hold.stage() == HoldStage::Running && hold.runner == spec.runner;
            if is_own && context.goal == Goal::Run {
                self.0
                    .insert(node.name.clone(), Command::Running { rebooted_at: None });
                actions.push(Action::Call(
                    lane(),
                    Call::Command {
                        node: node.name.clone(),
                        uid: node.uid.clone(),
                    },
                ));
            }
            return;
        };
        match command {
            Command::Running { rebooted_at } if has_rebooted => {
                if uptime >= *rebooted_at.get_or_insert(uptime) + LONGEST_HANG {
                    actions.push(Action::Cancel(lane()));
                    news.push(News::CommandHangs {
                        node: node.name.clone(),
                    });
                    *command = Command::Succeeded;
                }
            }
            Command::InDoubt { .. } if has_rebooted => *command = Command::Succeeded,
            Command::InDoubt { how, since } => {
                if hold.stage() == HoldStage::Running
                    && node.ready
                    && uptime >= *since + SIGN_OF_REBOOT_WITHIN
                {
                    *command = Command::Failed(format!("{how}, and the Node has not rebooted"));
                }
            }
            Command::Running { .. } | Command::Succeeded | Command::Failed(_) => {}
        }
    }

    pub(super) fn ended(
        &mut self,
        node: &str,
        result: Result<(), String>,
        spec: &Spec,
        clock: &Clock,
    ) {
        let command = match result {
            Ok(()) => Command::Succeeded,
            Err(how) if spec.until_rebooted => Command::InDoubt {
                how,
                since: clock.uptime(),
            },
            Err(how) => Command::Failed(how),
        };
        self.0.insert(node.to_owned(), command);
    }

    pub(super) fn of(&self, node: &str) -> Option<&Command> {
        self.0.get(node)
    }

    /// Each Node whose command has failed, and how.
    pub(super) fn failures(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().filter_map(|(node, command)| match command {
            Command::Failed(how) => Some((node, how)),
            _ => None,
        })
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failures().next().is_some()
    }

    pub(super) fn is_running(&self) -> bool {
        self.0
            .values()
            .any(|it| matches!(it, Command::Running { .. }))
    }
}
