//! Reading and showing NodeMaintenances, for `why` and `status`. `maintain` shows its own status in the same words.

use jiff::Timestamp;
use kube::Resource;
use offramp::{Blocker, BlockerReason, text};
use offramp_kinds::records::{MaintenancePhase, MaintenanceStatus, NodeMaintenance};
use offramp_kinds::{creation_time, is_deleting, reference};
use serde::Serialize;

use crate::page::Page;
use crate::removals::timed;
use crate::source::{Search, Source};
use crate::watch::{Answer, Facts};
use crate::{Ending, blockers};

const MAINTENANCES_SHOWN: usize = 30;
const NODES_SHOWN: usize = 20;

#[derive(Serialize)]
pub(crate) struct MaintenanceView {
    /// NAMESPACE/NAME.
    name: String,
    pub cluster: Option<String>,
    reason: String,
    since: Option<Timestamp>,
    status: MaintenanceStatus,
}

/// None if they cannot be listed, as where offramp is not installed.
pub(crate) async fn open(search: &Search) -> Option<Source<NodeMaintenance>> {
    search.open_or_fall_back(|_| true).await.0.ok()
}

pub(crate) fn in_progress(source: &Option<Source<NodeMaintenance>>) -> Vec<MaintenanceView> {
    let objects = source
        .iter()
        .flat_map(|it| it.matching(|it| !it.phase().is_final()));
    objects.map(|it| MaintenanceView::of(&it)).collect()
}

impl MaintenanceView {
    pub(crate) fn of(object: &NodeMaintenance) -> Self {
        let mut status = object.status.clone().unwrap_or_default();
        if object.status.is_none() || (is_deleting(object) && status.blockers.is_empty()) {
            let since = object
                .meta()
                .deletion_timestamp
                .as_ref()
                .map(|it| it.0)
                .or(creation_time(object));
            let unseen = Blocker::passing(
                BlockerReason::ServiceFailing,
                reference(object),
                "no orchestrator has acted on it yet",
            )
            .with_remedy("Wait. To see whether one leads: `kubectl offramp status`")
            .with_since(since.map(offramp_kinds::time::to_proto));
            (status.blockers, status.blocker_count) =
                (timed(vec![unseen]).iter().map(Into::into).collect(), 1);
        }
        Self {
            name: object.request_name(),
            cluster: object.spec.cluster.clone(),
            reason: object.spec.reason.clone(),
            since: creation_time(object),
            status,
        }
    }

    /// Its finalizer kept it until its Nodes were back.
    pub(crate) fn deleted(object: &NodeMaintenance) -> Self {
        let status = MaintenanceStatus {
            phase: MaintenancePhase::Released,
            ..MaintenanceStatus::default()
        };
        Self {
            status,
            ..Self::of(object)
        }
    }

    fn blockers(&self) -> Vec<Blocker> {
        self.status.blockers.iter().map(Blocker::from).collect()
    }

    pub(crate) fn fact(&self) -> (String, String) {
        let top = self
            .blockers()
            .first()
            .map(|it| format!("; {}: {}", blockers::heading(it, None), blockers::why(it)));
        (
            format!("nodemaintenance/{}", self.name),
            format!(
                "{}, {}{}",
                self.status.phase,
                counts(&self.status),
                top.unwrap_or_default()
            ),
        )
    }
}

impl Answer for MaintenanceView {
    fn render(&self, page: &mut Page, now: Timestamp) {
        let cluster = self
            .cluster
            .as_ref()
            .map(|it| format!(", of Cluster {it}"))
            .unwrap_or_default();
        page.line(&format!("NodeMaintenance {}{cluster}", self.name));
        if !self.reason.is_empty() {
            page.hanging("Reason: ", &self.reason);
        }
        page.hanging(
            "Phase:  ",
            &format!("{}; {}", self.status.phase, counts(&self.status)),
        );
        left_alone(page, &self.status);
        nodes_and_blockers(page, &self.status, now);
    }

    fn facts(&self) -> Facts {
        let nodes = self
            .status
            .nodes
            .iter()
            .map(|it| (format!("node/{}", it.name), it.stage.clone()));
        nodes.chain([self.fact()]).collect()
    }

    fn ending(&self) -> Option<Ending> {
        let needs_person = self.status.blockers.iter().any(|it| !it.waiting_can_help);
        (needs_person || self.status.phase.is_final()).then(|| Ending::blocked_if(needs_person))
    }
}

/// With `explains`, each row has its first blocker beneath.
pub(crate) fn table(page: &mut Page, views: &[MaintenanceView], explains: bool, now: Timestamp) {
    if views.is_empty() {
        return;
    }
    let row = |it: &MaintenanceView| {
        vec![
            it.name.clone(),
            it.status.phase.to_string(),
            format!("{}/{}", it.status.done, it.status.total),
            it.status.out.to_string(),
            it.since
                .map(|since| blockers::age(since, now))
                .unwrap_or_default(),
            it.blockers()
                .first()
                .map_or("-".to_owned(), |top| blockers::heading(top, None)),
        ]
    };
    let shown = &views[..views.len().min(MAINTENANCES_SHOWN)];
    page.gap();
    page.table_with(
        &["NODEMAINTENANCE", "PHASE", "DONE", "OUT", "AGE", "BLOCKER"],
        shown,
        row,
        |page, view| {
            if let Some(top) = view.blockers().first().filter(|_| explains) {
                page.hanging("  why:    ", &blockers::why(top));
                page.remedy("  remedy: ", &top.remedy);
            }
        },
    );
    page.more_rows(views.len() - shown.len());
}

/// `3 of 10 Nodes done, 2 out, 5 waiting`.
pub(crate) fn counts(status: &MaintenanceStatus) -> String {
    let mut text = format!(
        "{} of {} done",
        status.done,
        text::count(status.total as usize, "Node")
    );
    for (count, state) in [
        (status.skipped, "skipped"),
        (status.out, "out"),
        (status.waiting, "waiting"),
    ] {
        if count > 0 {
            text += &format!(", {count} {state}");
        }
    }
    text
}

pub(crate) fn left_alone(page: &mut Page, status: &MaintenanceStatus) {
    if status.skipped > 0 {
        page.hanging("Skipped: ", &text::capped_list(&status.skipped_nodes, 10));
    }
    if status.newer > 0 {
        page.line(&format!(
            "Left alone: {} that joined after the start.",
            text::count(status.newer as usize, "Node")
        ));
    }
}

pub(crate) fn nodes_and_blockers(page: &mut Page, status: &MaintenanceStatus, now: Timestamp) {
    if !status.nodes.is_empty() {
        let rows = status.nodes.iter().take(NODES_SHOWN).map(|it| {
            [
                it.name.clone(),
                it.stage.clone(),
                it.since
                    .as_ref()
                    .map(|since| blockers::age(since.0, now))
                    .unwrap_or_default(),
            ]
        });
        page.gap();
        page.table(&["NODE", "STAGE", "FOR"], rows);
        if let more @ 1.. = (status.out as usize).saturating_sub(NODES_SHOWN) {
            page.line(&format!("and {more} more"));
        }
    }
    if !status.blockers.is_empty() {
        page.gap();
        let found = Vec::from_iter(status.blockers.iter().map(Blocker::from));
        blockers::render(page, &found, status.blocker_count as usize, Some(now));
    }
}
