//! `force` and `hold`. They only annotate one Machine, and the orchestrator does the rest.

pub(crate) mod force;
mod force_marks;
pub(crate) mod hold;

use offramp_clusters::explain;
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Pin};
use offramp_kinds::reference;

use crate::session::Session;
use crate::target::{Kind, Target, find};

async fn read(words: &[String], session: &Session) -> anyhow::Result<Machine> {
    let target = Target::parse(words, Kind::Machine, session.chosen_namespace()?)?;
    find::machine(&target.only(&[Kind::Machine, Kind::Node])?, session).await
}

/// The patch is pinned to the Machine's UID, so it cannot change a later Machine of the same name.
async fn annotate(
    machine: &Machine,
    changes: Annotations,
    session: &Session,
) -> anyhow::Result<()> {
    let patch = marks::annotation_patch(machine, changes, Pin::Uid);
    let sent = marks::send_patch(&session.client().await?, machine, &patch).await;
    Ok(sent.map_err(|error| explain(&format!("annotating {}", reference(machine)), &error))?)
}
