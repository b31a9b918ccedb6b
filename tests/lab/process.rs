//! Child processes that end with the value that owns them.

use std::fs::{self, OpenOptions};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::eventually;

/// A loopback port that is free now. The program that gets it binds it only later, so it comes from below the ephemeral
/// range, where no outgoing connection can take it meanwhile.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..20_000)));
    let mut candidates =
        (0..20_000).map(|_| 11_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16);
    candidates
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .expect("no free port")
}

/// A command with a clean environment: it inherits no proxy, kubeconfig, cloud credentials or collector from the
/// machine.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().stdin(Stdio::null());
    command
        .env("PATH", "/usr/bin:/bin")
        .env("AWS_EC2_METADATA_DISABLED", "true");
    // Nothing listens on this port, so a program that is given no cloud finds none.
    command
        .env("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        .env("HOME", "/nonexistent");
    command
        .env("AWS_ACCESS_KEY_ID", "lab")
        .env("AWS_SECRET_ACCESS_KEY", "lab-secret-key");
    command
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts the exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stdout or stderr contains `expected`.
    #[track_caller]
    pub fn says(self, expected: &str) -> Self {
        assert!(
            self.stdout.contains(expected) || self.stderr.contains(expected),
            "no {expected:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}{}", self.stdout, self.stderr))
    }
}

pub async fn run(command: Command) -> Output {
    let mut command = tokio::process::Command::from(command);
    let output = tokio::time::timeout(crate::seconds(600), command.kill_on_drop(true).output())
        .await
        .expect("it hangs")
        .unwrap();
    output.into()
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

/// A child process that appends its stdout and stderr to a log file, and is killed when this is dropped.
pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = OpenOptions::new()
            .create(true)
            .append(true)
            .open(&log)
            .unwrap();
        let child = command
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        Self {
            command,
            child,
            log,
        }
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once a child has been waited for, its id may be somebody else's.
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the process exits", async || self.exit_status()).await
    }

    pub async fn listening(&mut self, port: u16) {
        eventually(
            &format!("{:?} listens", self.command.get_program().to_owned()),
            async || {
                assert!(
                    self.exit_status().is_none(),
                    "{:?} ended:\n{}",
                    self.command.get_program(),
                    self.log_tail(30)
                );
                TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
            },
        )
        .await;
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self, count: usize) -> String {
        let log = self.log();
        let lines: Vec<_> = log
            .lines()
            .map(|line| offramp::text::clip(line, 420))
            .collect();
        lines[lines.len().saturating_sub(count)..].join("\n")
    }

    /// `VmRSS` or `VmHWM`, in MiB. Zero once the process has ended.
    pub fn memory(&self, field: &str) -> f64 {
        memory_of(&self.child.id().to_string(), field)
    }
}

pub fn memory_of(process: &str, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let line = status.lines().find(|line| line.starts_with(field));
    line.and_then(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok())
        .unwrap_or(0.0)
        / 1024.0
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
