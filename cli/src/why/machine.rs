//! `why` for one Machine, named by itself or by its Node. If it is gone, its latest record answers.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{ErrorReason, Failure, text};
use offramp_kinds::capi::Machine;
use offramp_kinds::records::{MachineRemoval, Step};
use offramp_kinds::reference;

use super::render;
use crate::Ending;
use crate::page::Page;
use crate::removals::{self, NodePreviews, Records, RemovalView, Sources};
use crate::session::Session;
use crate::source::Search;
use crate::target::{Kind, Target};
use crate::watch::{self, Answer, Facts, Follow};

/// The step of a Machine that was seen to go, and has no record.
const GONE: &str = "Gone";

impl Answer for RemovalView {
    fn render(&self, page: &mut Page, now: Timestamp) {
        render::detail(page, self, now);
    }

    fn facts(&self) -> Facts {
        Facts::from([render::fact(self)])
    }

    fn ending(&self) -> Option<Ending> {
        match [GONE, Step::Finished.name()].contains(&self.step.as_str()) {
            true => Some(Ending::Done),
            false => removals::ending(std::slice::from_ref(self)),
        }
    }
}

pub(super) async fn show(
    session: &Session,
    search: Search,
    target: &Target,
    follow: Follow,
) -> anyhow::Result<Ending> {
    let current = target.namespace_or_current(session).await?;
    let (sources, namespace, name) = if target.kind == Kind::Node {
        let node = target.name.clone();
        let machines = search
            .open_required(move |it: &Machine| it.node_name() == Some(&node))
            .await?;
        let sources = Sources::open(&search, machines, Records::OfNode(target.name.clone())).await;
        let (namespace, name) = machine_of_node(&sources, &target.name)?;
        (sources, namespace, name)
    } else {
        let machines = search.open_named(&target.name, &current).await?;
        let sources =
            Sources::open(&search, machines, Records::OfMachine(target.name.clone())).await;
        let namespace = target.choose_namespace(namespaces(&sources), &current)?;
        (sources, namespace, target.name.clone())
    };
    let previews = NodePreviews::new(session.workloads().await?.clone());
    sources.check_watches()?;
    let first = find(&sources, &namespace, &name)?;
    anyhow::ensure!(
        follow != Follow::Wait || first.since.is_some(),
        "Machine {namespace}/{name} is not being deleted, so there is nothing to wait for"
    );
    let gone = || RemovalView {
        namespace: namespace.clone(),
        cluster: first.cluster.clone(),
        machine: name.clone(),
        node: first.node.clone(),
        managed: first.managed,
        step: GONE.to_owned(),
        since: first.since.or(Some(Timestamp::now())),
        ..RemovalView::default()
    };
    let build_answer = async || {
        sources.check_watches()?;
        let mut removal = find(&sources, &namespace, &name).unwrap_or_else(|_| gone());
        previews.explain(std::slice::from_mut(&mut removal)).await;
        Ok(removal)
    };
    watch::follow(session, follow, build_answer).await
}

fn namespaces(sources: &Sources) -> BTreeSet<String> {
    let records = sources.records.objects().into_iter();
    let recorded = records.map(|it| it.spec.namespace.clone());
    sources.machines.namespaces().chain(recorded).collect()
}

/// The namespace and name of the Node's Machine. Nodes in different clusters can have the same name, so several
/// Machines are an error. If no Machine has the Node, the latest record that names it decides.
fn machine_of_node(sources: &Sources, node: &str) -> Result<(String, String), Failure> {
    let machines = sources.machines.objects();
    match (&machines[..], sources.records.latest(|_| true)) {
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

fn find(sources: &Sources, namespace: &str, name: &str) -> Result<RemovalView, Failure> {
    let machines = sources
        .machines
        .matching(|it| it.cluster().namespace == namespace && it.name_any() == name);
    let uids: Vec<_> = machines.iter().filter_map(|it| it.uid()).collect();
    if let Some(mut removal) = sources.describe(machines).0.pop() {
        // A drain ahead that was taken back may have lost something.
        let is_taken_back = |it: &MachineRemoval| {
            uids.contains(&it.spec.machine_uid) && it.status.as_ref().is_some_and(|it| it.ahead)
        };
        if removal.record.is_none() {
            removal.record = sources
                .records
                .latest(is_taken_back)
                .and_then(|it| it.status.clone());
        }
        return Ok(removal);
    }
    let is_its_own =
        |it: &MachineRemoval| it.spec.namespace == namespace && it.spec.machine == name;
    match sources.records.latest(is_its_own) {
        Some(latest) => Ok(RemovalView::of_record(&latest)),
        None => Err(Failure::new(
            ErrorReason::MachineNotFound,
            format!("Machine {namespace}/{name} does not exist, and no record names it"),
        )),
    }
}
