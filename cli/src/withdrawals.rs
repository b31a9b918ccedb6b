//! The words for whether a surged pod leaves its Services before its eviction, in a preview, a drain and a record.

use std::collections::BTreeSet;

use offramp::drain::v1::Withdrawal;
use offramp::{ObjectRef, text};

use crate::page::Page;

pub(crate) fn brief(withdrawal: &Withdrawal) -> String {
    match (withdrawal.withdrawn, withdrawal.why.as_str()) {
        (true, "") => "withdrawn from its Services".to_owned(),
        (true, remark) => format!("withdrawn from its Services; {remark}"),
        (false, why) => format!("not withdrawn: {why}"),
    }
}

/// The warnings that have been given. The pods of a workload share theirs.
#[derive(Default)]
pub(crate) struct Warnings(BTreeSet<(String, String)>);

impl Warnings {
    /// True once for each workload whose requests may fail.
    pub(crate) fn is_due(&mut self, withdrawal: &Withdrawal) -> bool {
        withdrawal.requests_may_fail
            && self
                .0
                .insert((withdrawal.why.clone(), withdrawal.remedy.clone()))
    }
}

pub(crate) fn warn(page: &mut Page, subject: &ObjectRef, withdrawal: &Withdrawal) {
    let why = withdrawal.why.trim_end_matches('.');
    let lead = if withdrawal.withdrawn {
        ""
    } else {
        "it is not withdrawn: "
    };
    let facts = text::escape_backticks(&format!(
        "requests to {subject} may fail, because {lead}{why}"
    ));
    page.remedy(
        "Warning: ",
        format!("{facts}. {}", withdrawal.remedy).trim_end(),
    );
}
