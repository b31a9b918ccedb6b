//! The user's command. It gets no shell, so a Node's name is never read as anything but a word.
//!
//! A command outlives a run that is killed. So its standard input is an empty file that it keeps locked, by which the
//! next run on this computer sees that it is still at work.

use std::fs::{self, File, TryLockError};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::Stdio;

use offramp::Failure;
use offramp_kinds::kubectl;
use rustix::process::{Pid, Signal, kill_process_group};

const PLACEHOLDER: &str = "{}";

/// A typo must be found before a Node is drained for it.
pub(super) fn check(command: &[String]) -> Result<(), Failure> {
    let Some(program) = command
        .first()
        .filter(|it| !it.contains(PLACEHOLDER) && which::which(it).is_err())
    else {
        return Ok(());
    };
    let failure = Failure::invalid(format!("{program:?} is not a program that can be run"));
    Err(failure.with_remedy("Nothing was changed. The command gets no shell, so give each of its words by itself, or use sh -c."))
}

pub(super) fn for_node(command: &[String], node: &str) -> Vec<String> {
    command
        .iter()
        .map(|word| word.replace(PLACEHOLDER, node))
        .collect()
}

/// As one would type it in a shell.
pub(super) fn quoted(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|it| kubectl::quote(it))).join(" ")
}

/// None for a user who has no home.
fn lock_path(node_uid: &str) -> Option<PathBuf> {
    offramp::text::check_name("", node_uid).ok()?;
    Some(
        std::env::home_dir()?
            .join(".kube/cache/offramp")
            .join(node_uid),
    )
}

pub(super) fn is_running(node_uid: &str) -> bool {
    let file = lock_path(node_uid).and_then(|path| File::open(path).ok());
    file.is_some_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)))
}

fn lock(path: &PathBuf) -> io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::create(path)?;
    let file = File::open(path)?;
    file.try_lock_shared()?;
    Ok(file)
}

/// Ends a command that is given up, with the processes that it has started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            // It fails if they have all ended already.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// The error says how the command failed, such as "ended with exit status: 1".
pub(super) async fn run(
    words: Vec<String>,
    node_uid: String,
    keeps_stdout_free: bool,
) -> Result<(), String> {
    let (program, arguments) = words.split_first().ok_or("is empty")?;
    let path = lock_path(&node_uid);
    let stdin = path
        .as_ref()
        .and_then(|it| lock(it).ok())
        .map_or(Stdio::null(), Stdio::from);
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).stdin(stdin).kill_on_drop(true);
    if keeps_stdout_free {
        command.stdout(io::stderr());
    }
    // On a terminal it stays in our group, where it gets Ctrl-C and can ask for a password.
    let has_own_group = !io::stdin().is_terminal() && !io::stderr().is_terminal();
    if has_own_group {
        command.process_group(0);
    }
    let mut child = command
        .spawn()
        .map_err(|error| format!("could not be started: {error}"))?;
    let mut group = Group(
        child
            .id()
            .filter(|_| has_own_group)
            .and_then(|id| Pid::from_raw(id.try_into().ok()?)),
    );
    let ended = child.wait().await;
    group.0 = None;
    if let Some(path) = path {
        let _ = fs::remove_file(path);
    }
    match ended {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("ended with {status}")),
        Err(error) => Err(format!("could not be waited for: {error}")),
    }
}
