//! `kubectl offramp`. It runs the services' own code with the user's credentials, or calls a deployed service.

mod blockers;
mod certificates;
mod check;
mod drain;
mod history;
mod leaks;
mod maintain;
mod maintenances;
mod nodes;
mod one_machine;
mod page;
mod release;
mod removals;
mod scale_down;
mod services;
mod session;
mod source;
mod status;
mod target;
mod teardown;
mod watch;
mod why;
mod withdrawals;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use offramp::{ErrorReason, Failure, text};

use crate::session::{GlobalArgs, Session};

const EXIT_CODES: &str =
    "Exit codes: 0 done, 1 error, 2 usage, 3 still blocked, or check or leaks found something.";
/// The global options that each command's help repeats. All of them would push its own off the screen.
const EVERYDAY_OPTIONS: [&str; 3] = ["context", "namespace", "output"];

/// Takes Nodes, Machines and clusters out of service, and says what blocks that.
#[derive(Parser)]
#[command(name = "kubectl-offramp", bin_name = "kubectl offramp", version)]
#[command(after_help = format!("{}\n\n{EXIT_CODES}", target::FORMS))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: GlobalArgs,
}

#[derive(Subcommand)]
enum Command {
    Status(status::Args),
    Why(why::Args),
    History(history::Args),
    Force(one_machine::force::Args),
    Hold(one_machine::hold::Args),
    Check(check::Args),
    Drain(drain::Args),
    Maintain(maintain::Args),
    Restore(maintain::restore::Args),
    DeleteNode(nodes::DeleteArgs),
    Orphans(nodes::OrphansArgs),
    ScaleDown(scale_down::Args),
    Teardown(teardown::Args),
    Leaks(leaks::Args),
    Release(release::Args),
    FallBack(release::fall_back::Args),
    Certificates(certificates::Args),
    /// Print shell completions for kubectl-offramp
    #[command(after_help = "Example:\n  source <(kubectl offramp completion bash)")]
    Completion {
        shell: clap_complete::Shell,
    },
}

/// How a command that met no error ended.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Done,
    Blocked,
}

impl Ending {
    fn blocked_if(blocked: bool) -> Self {
        if blocked { Self::Blocked } else { Self::Done }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { command, global } = parse().unwrap_or_else(|error| error.exit());
    match run(command, Session::new(global)).await {
        Ok(Ending::Done) => ExitCode::SUCCESS,
        Ok(Ending::Blocked) => ExitCode::from(3),
        Err(error) => {
            let failure = error.downcast_ref::<Failure>();
            page::warn(&text::printable(&format!("error: {error:#}")));
            if let Some(failure) = failure.filter(|failure| !failure.remedy.is_empty()) {
                page::warn(&text::printable(&failure.remedy));
            }
            failure
                .and_then(hint_about_cluster)
                .into_iter()
                .for_each(page::warn);
            let is_usage =
                failure.is_some_and(|failure| failure.reason == ErrorReason::InvalidRequest);
            ExitCode::from(if is_usage { 2 } else { 1 })
        }
    }
}

/// kubectl's own `--cluster` means something else, and a Node is easily looked for in the wrong cluster.
fn hint_about_cluster(failure: &Failure) -> Option<&'static str> {
    let has_flag = std::env::args_os()
        .any(|it| it == "--cluster" || it.to_string_lossy().starts_with("--cluster="));
    match (failure.reason, has_flag) {
        (ErrorReason::ClusterNotFound, true) => Some(
            "--cluster names a Cluster API Cluster. To choose a cluster of the kubeconfig, use --context.",
        ),
        (ErrorReason::NodeNotFound, false) => {
            Some("For a Node of a workload cluster, add --cluster NS/NAME.")
        }
        _ => None,
    }
}

fn definition() -> clap::Command {
    let mut definition = Cli::command();
    // This copies the global options into each command.
    definition.build();
    let shorten = |option: clap::Arg| match option.is_global_set() {
        true if EVERYDAY_OPTIONS.contains(&option.get_id().as_str()) => {
            option.help_heading("Global options (all are in kubectl offramp --help)")
        }
        true => option.hide(true),
        false => option,
    };
    definition.mut_subcommands(|command| command.mut_args(shorten))
}

fn parse() -> Result<Cli, clap::Error> {
    let mut definition = definition();
    let given = definition.try_get_matches_from_mut(std::env::args_os())?;
    if let Some(name) = blank_argument(&definition, &given) {
        let message = format!("the value of {name} is empty\n");
        return Err(clap::Error::raw(
            clap::error::ErrorKind::InvalidValue,
            message,
        ));
    }
    Cli::from_arg_matches(&given)
}

/// An unset shell variable leaves an empty value. As a selector that would match everything, and as a name it would
/// count as not given, so no argument may be blank. The hidden flags are kubectl's, and most have no effect. The
/// words after `--` are another program's.
fn blank_argument(definition: &clap::Command, given: &ArgMatches) -> Option<String> {
    let is_blank = |argument: &&clap::Arg| {
        let id = argument.get_id().as_str();
        let mut values = given.get_raw(id).into_iter().flatten();
        given.value_source(id) == Some(ValueSource::CommandLine)
            && !argument.is_hide_set()
            && !argument.is_last_set()
            && values.any(|value| value.to_string_lossy().trim().is_empty())
    };
    if let Some(argument) = definition.get_arguments().find(is_blank) {
        return Some(
            argument
                .get_long()
                .map_or_else(|| argument.to_string(), |long| format!("--{long}")),
        );
    }
    let (name, given) = given.subcommand()?;
    blank_argument(definition.find_subcommand(name)?, given)
}

async fn run(command: Command, session: Session) -> anyhow::Result<Ending> {
    match command {
        Command::Why(args) => why::run(args, &session).await,
        Command::History(args) => history::run(args, &session).await,
        Command::Status(args) => status::run(args, &session).await,
        Command::Force(args) => one_machine::force::run(args, &session).await,
        Command::Hold(args) => one_machine::hold::run(args, &session).await,
        Command::Check(args) => check::run(args, &session).await,
        Command::Drain(args) => drain::run(args, &session).await,
        Command::Maintain(args) => maintain::run(args, &session).await,
        Command::Restore(args) => maintain::restore::run(args, &session).await,
        Command::DeleteNode(args) => nodes::delete(args, &session).await,
        Command::Orphans(args) => nodes::orphans(args, &session).await,
        Command::ScaleDown(args) => scale_down::run(args, &session).await,
        Command::Teardown(args) => teardown::run(args, &session).await,
        Command::Leaks(args) => leaks::run(args, &session).await,
        Command::Release(args) => release::run(args, &session).await,
        Command::FallBack(args) => release::fall_back::run(args, &session).await,
        Command::Certificates(args) => certificates::run(args, &session).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "kubectl-offramp", &mut script);
            page::print(&String::from_utf8_lossy(&script));
            Ok(Ending::Done)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands() {
            assert!(
                command
                    .get_after_help()
                    .is_some_and(|help| help.to_string().contains("kubectl offramp")),
                "{command}"
            );
        }
    }
}
