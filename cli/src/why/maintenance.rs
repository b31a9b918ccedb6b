//! `why` for one NodeMaintenance, named by itself or by a Node that it has out.

use offramp_clusters::explain;
use offramp_kinds::records::NodeMaintenance;

use crate::maintenances::{self, MaintenanceView};
use crate::session::Session;
use crate::source::{Search, Source};
use crate::target::Target;
use crate::watch;

pub(super) async fn show(session: &Session, search: Search, target: &Target) -> anyhow::Result<()> {
    let (opened, _) = search.named(&target.name).open_or_fall_back(|_| true).await;
    let source = opened.map_err(|error| explain("listing NodeMaintenances", &error))?;
    let current = target.namespace_or_current(session).await?;
    let namespace = target.choose_namespace(source.namespaces().collect(), &current)?;
    show_one(
        session,
        &search,
        &source,
        format!("{namespace}/{}", target.name),
    )
    .await
}

/// Returns false if no NodeMaintenance has the Node out.
pub(super) async fn show_of_node(
    session: &Session,
    search: &Search,
    node: &str,
) -> anyhow::Result<bool> {
    let has_node = |it: &NodeMaintenance| {
        it.status
            .iter()
            .flat_map(|it| &it.nodes)
            .any(|it| it.name == node)
    };
    let Some(source) = maintenances::open(search).await else {
        return Ok(false);
    };
    let Some(object) = source.latest(has_node) else {
        return Ok(false);
    };
    show_one(session, search, &source, object.request_name())
        .await
        .map(|()| true)
}

async fn show_one(
    session: &Session,
    search: &Search,
    source: &Source<NodeMaintenance>,
    name: String,
) -> anyhow::Result<()> {
    let build_answer = async || {
        source.check_watch()?;
        let object = source.latest(|it| it.request_name() == name);
        Ok(MaintenanceView::of(&*object.ok_or_else(|| {
            anyhow::anyhow!("NodeMaintenance {name} does not exist")
        })?))
    };
    watch::show(session, search.is_watching, build_answer).await
}
