//! `why` for one Machine, named by itself or by its Node. If it is gone, its latest record answers.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{ErrorReason, Failure, text};
use offramp_kinds::capi::Machine;
use offramp_kinds::records::MachineRemoval;
use offramp_kinds::{creation_time, reference};

use super::render;
use crate::page::Page;
use crate::removals::{NodePreviews, Removal, Sources};
use crate::session::Session;
use crate::source::Search;
use crate::target::{Kind, Target};
use crate::watch::{self, Answer, Facts};

impl Answer for Removal {
    fn render(&self, page: &mut Page, now: Timestamp) {
        render::detail(page, self, now);
    }

    fn facts(&self) -> Facts {
        Facts::from([render::fact(self)])
    }
}

pub(super) async fn show(session: &Session, search: Search, target: &Target) -> anyhow::Result<()> {
    let current = target.namespace_or_current(session).await?;
    let (sources, namespace, name) = if target.kind == Kind::Node {
        let sources = open_by_node(&search, &target.name).await?;
        let (namespace, name) = machine_of_node(&sources, &target.name)?;
        (sources, namespace, name)
    } else {
        let sources = open_by_name(&search, &current, &target.name).await?;
        let namespace = target.choose_namespace(namespaces(&sources), &current)?;
        (sources, namespace, target.name.clone())
    };
    let previews = NodePreviews::new(session.workloads().await?.clone());
    let build_answer = async || {
        sources.check_watches()?;
        let mut removal = find(&sources, &namespace, &name)?;
        previews.explain(std::slice::from_mut(&mut removal)).await;
        Ok(removal)
    };
    watch::show(session, search.is_watching, build_answer).await
}

async fn open_by_name(search: &Search, current: &str, name: &str) -> anyhow::Result<Sources> {
    let machines = search.open_named(name, current).await?;
    let name = name.to_owned();
    Ok(Sources::open(search, machines, move |record| record.spec.machine == name).await)
}

async fn open_by_node(search: &Search, node: &str) -> Result<Sources, Failure> {
    let (of_machine, of_record) = (node.to_owned(), node.to_owned());
    let has_node = move |machine: &Machine| machine.node_name() == Some(&of_machine);
    let had_node = move |record: &MachineRemoval| {
        record
            .status
            .as_ref()
            .is_some_and(|it| it.node == of_record)
    };
    let machines = search.open_required(has_node).await?;
    Ok(Sources::open(search, machines, had_node).await)
}

/// The namespaces that have a Machine of the wanted name, or a record of one.
fn namespaces(sources: &Sources) -> BTreeSet<String> {
    let machines = sources.machines.namespaces();
    let records = sources
        .records
        .objects()
        .into_iter()
        .map(|it| it.spec.namespace.clone());
    machines.chain(records).collect()
}

/// The namespace and name of the Node's Machine. Nodes in different clusters can have the same name, so several
/// Machines are an error. If no Machine has the Node, the latest record that names it decides.
fn machine_of_node(sources: &Sources, node: &str) -> Result<(String, String), Failure> {
    let machines = sources.machines.objects();
    let latest_record = sources
        .records
        .objects()
        .into_iter()
        .max_by_key(|it| creation_time(&**it));
    match (&machines[..], latest_record) {
        ([only], _) => Ok((only.cluster().namespace, only.name_any())),
        ([], Some(record)) => Ok((record.spec.namespace.clone(), record.spec.machine.clone())),
        ([], None) => Err(Failure::new(
            ErrorReason::MachineNotFound,
            format!("no Machine has the Node {node}, and no record names it"),
        )),
        _ => {
            let names: Vec<_> = machines.iter().map(|it| reference(&**it)).collect();
            Err(Failure::invalid(format!(
                "several Machines have a Node {node}: {}. Name one of them",
                text::capped_list(&names, 10)
            )))
        }
    }
}

fn find(sources: &Sources, namespace: &str, name: &str) -> Result<Removal, Failure> {
    let mut machines = sources.machines.objects();
    machines.retain(|it| it.cluster().namespace == namespace && it.name_any() == name);
    if let Some(removal) = sources.describe(machines).0.pop() {
        return Ok(removal);
    }
    let mut records = sources.records.objects();
    records.retain(|it| it.spec.namespace == namespace && it.spec.machine == name);
    match records
        .iter()
        .max_by_key(|record| creation_time(&***record))
    {
        Some(latest) => Ok(Removal::of_record(latest)),
        None => Err(Failure::new(
            ErrorReason::MachineNotFound,
            format!("Machine {namespace}/{name} does not exist, and no record names it"),
        )),
    }
}
