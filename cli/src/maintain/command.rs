//! The user's command. It gets no shell, so a Node's name is never read as anything but a word.

use std::process::Stdio;

use offramp::Failure;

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

/// Several run at once, so none gets the standard input. The error completes "the command".
pub(super) async fn run(words: Vec<String>, keeps_stdout_free: bool) -> Result<(), String> {
    let (program, arguments) = words.split_first().ok_or("is empty")?;
    let mut command = tokio::process::Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .kill_on_drop(true);
    if keeps_stdout_free {
        command.stdout(std::io::stderr());
    }
    match command.status().await {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("ended with {status}")),
        Err(error) => Err(format!("could not be started: {error}")),
    }
}
