//! `why` for one NodeMaintenance, named by itself or by a Node that it has out.

use kube::ResourceExt;
use offramp_clusters::explain;
use offramp_kinds::records::NodeMaintenance;

use crate::Ending;
use crate::maintenances::{self, MaintenanceView};
use crate::session::Session;
use crate::source::{Search, Source};
use crate::target::Target;
use crate::watch::{self, Follow};

pub(super) async fn show(
    session: &Session,
    search: Search,
    target: &Target,
    follow: Follow,
) -> anyhow::Result<Ending> {
    let (opened, _) = search.named(&target.name).open_or_fall_back(|_| true).await;
    let source = opened.map_err(|error| explain("listing NodeMaintenances", &error))?;
    let current = target.namespace_or_current(session).await?;
    let namespace = target.choose_namespace(source.namespaces().collect(), &current)?;
    let name = format!("{namespace}/{}", target.name);
    source.check_watch()?;
    let object = source.latest(|it: &NodeMaintenance| it.request_name() == name);
    let object = object.ok_or_else(|| anyhow::anyhow!("NodeMaintenance {name} does not exist"))?;
    show_one(session, &source, &object, follow).await
}

/// None if no NodeMaintenance has the Node out.
pub(super) async fn show_of_node(
    session: &Session,
    search: &Search,
    node: &str,
    follow: Follow,
) -> anyhow::Result<Option<Ending>> {
    let has_node = |it: &NodeMaintenance| {
        it.status
            .iter()
            .flat_map(|it| &it.nodes)
            .any(|it| it.name == node)
    };
    let source = maintenances::open(search).await.unwrap_or_default();
    match source.latest(has_node) {
        Some(object) => show_one(session, &source, &object, follow).await.map(Some),
        None => Ok(None),
    }
}

async fn show_one(
    session: &Session,
    source: &Source<NodeMaintenance>,
    first: &NodeMaintenance,
    follow: Follow,
) -> anyhow::Result<Ending> {
    let build_answer = async || {
        source.check_watch()?;
        Ok(match source.latest(|it| it.uid() == first.uid()) {
            Some(object) => MaintenanceView::of(&object),
            None => MaintenanceView::deleted(first),
        })
    };
    watch::follow(session, follow, build_answer).await
}
