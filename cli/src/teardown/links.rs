//! Keeping a VPC's links on disk, so that an interrupted teardown still knows whose an address was.

use std::{env, fs, io::ErrorKind, path::PathBuf};

use anyhow::Context;
use offramp::infra_teardown::v1::Link;

pub(super) struct LinkFile(PathBuf);

impl LinkFile {
    /// `name` may hold anything: only its letters, digits and dashes reach the path.
    pub(super) fn named(name: &str) -> anyhow::Result<Self> {
        let state = env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".local/state")));
        let name = name
            .trim()
            .to_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        Ok(Self(
            state
                .context("set HOME or XDG_STATE_HOME")?
                .join("offramp")
                .join(format!("{name}.json")),
        ))
    }

    pub(super) fn read(&self) -> anyhow::Result<Vec<Link>> {
        match fs::read(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read
                .map_err(anyhow::Error::from)
                .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        }
        .with_context(|| format!("cannot read {}", self.0.display()))
    }

    pub(super) fn write(&self, links: &[Link]) -> anyhow::Result<()> {
        let draft = self.0.with_extension("draft");
        let replace = || {
            self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&draft, serde_json::to_vec_pretty(links)?)?;
            fs::rename(&draft, &self.0)
        };
        replace().with_context(|| {
            format!(
                "cannot write {}, without which Elastic IPs could leak",
                self.0.display()
            )
        })
    }
}
