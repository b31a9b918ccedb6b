//! `force` and `hold`. They only annotate one Machine, and the orchestrator does the rest.

pub(crate) mod force;
pub(crate) mod hold;

use kube::Api;
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{explain, request};
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Pin};
use offramp_kinds::reference;

use crate::session::Session;
use crate::target::{Kind, Target};

/// Unlike `why`, this never takes a Machine from another namespace than the one that is named or current.
async fn read(object: &[String], session: &Session) -> anyhow::Result<Machine> {
    let target = Target::parse(object, session.chosen_namespace()?)?;
    if target.kind != Kind::Machine {
        return Err(Failure::invalid("name one Machine, as machine/NAME").into());
    }
    let (namespace, name) = (target.namespace_or_current(session).await?, &target.name);
    let api = Api::<Machine>::namespaced(session.client().await?, &namespace);
    if let Some(machine) = request("reading the Machine", api.get_opt(name)).await? {
        return Ok(machine);
    }

    let mut failure = Failure::new(
        ErrorReason::MachineNotFound,
        format!("Machine {namespace}/{name} does not exist"),
    );
    let elsewhere = session.search(None, false).await?.named(name);
    let elsewhere = elsewhere.open(|_: &Machine| true).await.unwrap_or_default();
    let namespaces: Vec<_> = elsewhere.namespaces().collect();
    if !namespaces.is_empty() {
        let namespaces = text::capped_list(&namespaces, 5);
        failure = failure.with_remedy(format!(
            "There is one of that name in {namespaces}. Use -n."
        ));
    }
    Err(failure.into())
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
