//! What a teardown keeps on disk, because AWS no longer shows it once things are deleted.

use std::{
    env, fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::Context;
use offramp::infra_teardown::v1::{Link, Scope};

/// `name` may hold anything: only its letters, digits and dashes reach the path.
fn state_file(name: &str, extension: &str) -> anyhow::Result<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".local/state")))
        .context("set HOME or XDG_STATE_HOME")?;
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    Ok(state.join("offramp").join(format!("{name}.{extension}")))
}

/// Replaces the file in one step.
fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(&draft, content)?;
    fs::rename(&draft, path)
}

/// Exists once a teardown has found the cluster in the VPC. In a borrowed VPC, a teardown that has finished leaves no
/// tag behind, so without this a second run would look like a mistyped name.
pub(super) struct SeenFile(PathBuf);

impl SeenFile {
    pub(super) fn of(scope: &Scope) -> anyhow::Result<Self> {
        let name = format!("{}-{}", scope.vpc_id, scope.cluster_name);
        state_file(&name, "seen").map(Self)
    }

    /// Likewise for a volume, which leaves no trace once it is deleted.
    pub(super) fn of_volume(scope: &Scope, id: &str) -> anyhow::Result<Self> {
        state_file(
            &format!("{id}-{}-{}", scope.account_id, scope.region),
            "seen",
        )
        .map(Self)
    }

    pub(super) fn exists(&self) -> bool {
        self.0.exists()
    }

    pub(super) fn write(&self) -> anyhow::Result<()> {
        Ok(write(&self.0, b"")?)
    }
}

/// The links of a teardown, for a run that follows an interrupted one.
pub(super) struct LinkFile(PathBuf);

impl LinkFile {
    pub(super) fn named(name: &str) -> anyhow::Result<Self> {
        state_file(&name.trim().to_lowercase(), "json").map(Self)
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
        let path = self.0.display();
        write(&self.0, &serde_json::to_vec_pretty(links)?)
            .with_context(|| format!("cannot write {path}, without which Elastic IPs could leak"))
    }
}
