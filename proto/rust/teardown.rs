//! A teardown's messages: a cleanup in words, and the plan of a request.

use crate::infra_teardown::v1::{Cleanup, PlanTeardownRequest, TeardownRequest};
use crate::text;

const IDS_SHOWN: usize = 3;

impl Cleanup {
    /// What it is for, and its caution. It holds no backtick, so a command may follow it in a remedy.
    pub fn heading(&self) -> String {
        // An ARN repeats the account and the region.
        let ids = self
            .resource_ids
            .iter()
            .filter_map(|id| id.rsplit(':').next());
        let ids = text::capped_list(&Vec::from_iter(ids), IDS_SHOWN);
        text::escape_backticks(&match (self.command.as_str(), self.caution.as_str()) {
            ("", why) => format!("No command for {ids}: {why}"),
            (_, "") => format!("For {ids}"),
            (_, caution) => format!("For {ids} ({caution})"),
        })
    }

    pub fn remedy(&self) -> String {
        match self.command.as_str() {
            "" => self.heading(),
            command => format!("{}: `{command}`", self.heading()),
        }
    }
}

impl From<TeardownRequest> for PlanTeardownRequest {
    fn from(request: TeardownRequest) -> Self {
        let TeardownRequest {
            target,
            options,
            links,
            volume_ids,
        } = request;
        Self {
            target,
            options,
            links,
            volume_ids,
            gone_cluster_uid: String::new(),
        }
    }
}
