//! `why` for a MachineSet, a MachinePool or a control plane: the removals of its Machines.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp::{Blocker, text};
use offramp_kinds::capi::{MachinePool, MachineSet};
use offramp_kinds::is_deleting;
use serde::Serialize;

use super::render;
use crate::Ending;
use crate::page::Page;
use crate::removals::{self, NodePreviews, Records, RemovalView, Sources, sort_as_queued};
use crate::session::Session;
use crate::source::Search;
use crate::target::find::{Group, clusters_of_control_plane};
use crate::target::{Kind, Target};
use crate::watch::{self, Answer, Facts, Follow};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GroupAnswer {
    kind: String,
    name: String,
    cluster: String,
    machine_count: usize,
    /// The Nodes of a MachinePool that have no Machine.
    nodes_without_machine: usize,
    removals: Vec<RemovalView>,
    /// What would hold a removal that has not begun.
    ahead: Vec<Blocker>,
}

pub(super) async fn show(
    session: &Session,
    search: Search,
    mut target: Target,
    follow: Follow,
) -> anyhow::Result<Ending> {
    let (current, name) = (target.namespace_or_current(session).await?, &target.name);
    let found: BTreeSet<_> = match target.kind {
        Kind::MachineSet => search
            .open_named::<MachineSet>(name, &current)
            .await?
            .namespaces()
            .collect(),
        Kind::MachinePool => search
            .open_named::<MachinePool>(name, &current)
            .await?
            .namespaces()
            .collect(),
        _ => clusters_of_control_plane(&search, name)
            .await?
            .into_iter()
            .map(|it| it.namespace)
            .collect(),
    };
    target.namespace = Some(target.choose_namespace(found, &current)?);
    let group = Group::find(&target, session).await?;

    let search = search.within(&group.cluster.namespace);
    let machines = group.open_machines(&search).await?;
    let records = Records::UnfinishedOfCluster(group.cluster.name.clone());
    let sources = Sources::open(&search, machines, records).await;
    let previews = NodePreviews::new(session.workloads().await?.clone());
    let build_answer = async || {
        sources.check_watches()?;
        let (mut removals, _) = sources.describe(sources.machines.matching(is_deleting));
        sort_as_queued(&mut removals);
        previews.explain(&mut removals).await;
        let machine_count = sources.machines.objects().len();
        Ok(GroupAnswer {
            kind: group.kind.to_string(),
            name: group.name.clone(),
            cluster: group.cluster.to_string(),
            machine_count,
            nodes_without_machine: if machine_count == 0 {
                group.pool_nodes.len()
            } else {
                0
            },
            removals,
            ahead: sources.ahead_in(&group.cluster),
        })
    };
    watch::follow(session, follow, build_answer).await
}

impl Answer for GroupAnswer {
    fn render(&self, page: &mut Page, now: Timestamp) {
        let machines = text::count(self.machine_count, "Machine");
        page.line(&format!(
            "{} {}, of Cluster {}, has {machines}",
            self.kind, self.name, self.cluster
        ));
        if self.nodes_without_machine > 0 {
            let nodes = text::count(self.nodes_without_machine, "Node");
            page.line(&format!("Its provider removes its {nodes} by itself, and neither Cluster API nor offramp drains them."));
        }
        page.gap();
        render::overview(page, &self.removals, now);
        render::ahead(page, &self.ahead);
    }

    fn facts(&self) -> Facts {
        let mut facts: Facts = self.removals.iter().map(render::fact).collect();
        facts.extend(self.ahead.iter().map(render::fact_ahead));
        facts.insert("machines".to_owned(), self.machine_count.to_string());
        facts
    }

    fn ending(&self) -> Option<Ending> {
        removals::ending(&self.removals)
    }
}
