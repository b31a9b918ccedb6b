//! offramp's settings on a cluster's own objects: the causes that each workload accepts, and what stands in the wrong place.

use std::collections::{BTreeSet, HashMap};

use kube::core::ObjectMeta;
use offramp::scale_planner::v1::{Cause, Finding};
use offramp::{ObjectRef, text};
use offramp_kinds::marks;

use super::Snapshot;

const MAX_SETTING_PROBLEMS: usize = 100;
/// With the table's own share.
const BYTES_PER_ACCEPTANCE: usize = 256;

#[derive(Default)]
pub struct Settings {
    accepted: HashMap<ObjectRef, BTreeSet<Cause>>,
    /// For people. The pods of one workload share a line.
    pub problems: BTreeSet<String>,
}

impl Settings {
    pub fn accepts(&self, finding: &Finding) -> bool {
        let causes = finding
            .workload
            .as_ref()
            .and_then(|it| self.accepted.get(it));
        causes.is_some_and(|causes| causes.contains(&finding.cause()))
    }

    fn note(&mut self, workload: &ObjectRef, problem: &str) {
        if self.problems.len() < MAX_SETTING_PROBLEMS {
            let note = format!("A setting of {workload} is ignored: {problem}.");
            self.problems.insert(text::escape_backticks(&note));
        }
    }
}

impl Snapshot {
    pub(super) fn note_misplaced_settings(
        &mut self,
        kind: &str,
        metadata: &ObjectMeta,
        object: impl Fn() -> ObjectRef,
    ) {
        for problem in marks::misplaced_settings(kind, metadata) {
            self.settings.note(&object(), &problem.message);
        }
    }

    /// `workload` is the object itself, or for a pod the object that its findings are filed under.
    pub(super) fn read_settings(
        &mut self,
        kind: &str,
        metadata: &ObjectMeta,
        workload: impl Fn() -> ObjectRef,
    ) {
        self.note_misplaced_settings(kind, metadata, &workload);
        let accepted = metadata
            .annotations
            .as_ref()
            .and_then(|it| it.get(marks::ACCEPT));
        let names = accepted
            .into_iter()
            .flat_map(|it| it.split([',', ' ', '\n', '\r', '\t']));
        for name in names.filter(|it| !it.is_empty()) {
            let mut causes = (1..).map_while(|value| Cause::try_from(value).ok());
            let Some(cause) = causes.find(|it| format!("{it:?}").eq_ignore_ascii_case(name)) else {
                let problem = format!(
                    "{}: check has no cause {:?}",
                    marks::ACCEPT,
                    text::clip(name, 64)
                );
                self.settings.note(&workload(), &problem);
                continue;
            };
            let is_new = self
                .settings
                .accepted
                .entry(workload())
                .or_default()
                .insert(cause);
            self.bytes += BYTES_PER_ACCEPTANCE * usize::from(is_new);
        }
    }
}
