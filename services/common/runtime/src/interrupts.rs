//! The signals on which a command stops its work and cleans up.

use std::io::{self, IsTerminal};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// From here on SIGINT, SIGTERM, SIGQUIT and SIGHUP cancel `interrupted`. The second of them ends the process, but a
/// SIGHUP never counts: a terminal that closes can send two, one through the shell and one from the kernel.
pub fn catch_interrupts(interrupted: &CancellationToken) -> io::Result<()> {
    if !is_hangup_ignored() {
        let mut hangups = signal(SignalKind::hangup())?;
        let interrupted = interrupted.clone();
        tokio::spawn(async move {
            hangups.recv().await;
            interrupted.cancel();
        });
    }
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut quits = signal(SignalKind::quit())?;
    let interrupted = interrupted.clone();
    tokio::spawn(async move {
        for _ in 0..2 {
            tokio::select! {
                _ = interrupts.recv() => {}
                _ = terminations.recv() => {}
                _ = quits.recv() => {}
            }
            interrupted.cancel();
        }
        std::process::exit(130);
    });
    Ok(())
}

/// `nohup` asks for the command to outlive its terminal by ignoring SIGHUP, and a handler would undo that. Linux says
/// which signals are ignored. Elsewhere the sign is that `nohup` leaves no output on a terminal.
fn is_hangup_ignored() -> bool {
    const SIGHUP_BIT: u128 = 1;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(mask) => mask & SIGHUP_BIT != 0,
        None => !io::stdout().is_terminal() && !io::stderr().is_terminal(),
    }
}
