//! The volumes of `--delete-volume`, before any is deleted.

use offramp::infra_teardown::v1::{CloudResource, Plan};
use offramp::{ErrorReason, Failure, text};

use super::state::SeenFile;
use crate::drain::ProgressPrinter;

/// Takes ids as they are pasted: from a list with any separator, from a PersistentVolume's handle, or from an ARN.
pub(super) fn ids(arguments: &[String]) -> Vec<String> {
    let words = arguments
        .iter()
        .flat_map(|it| it.split(|c: char| c == ',' || c.is_whitespace()));
    let ids = words
        .filter(|word| !word.is_empty())
        .filter_map(|word| word.rsplit('/').next());
    ids.map(str::to_lowercase).collect()
}

/// To the service, a volume that does not exist has been deleted. A mistyped id or region looks the same, so it is an
/// error unless an earlier run has seen the volume.
pub(super) fn find<'a>(plan: &'a Plan, ids: &[String]) -> anyhow::Result<Vec<&'a CloudResource>> {
    let scope = plan.scope.clone().unwrap_or_default();

    let found: Vec<_> = plan
        .resources
        .iter()
        .filter(|it| ids.contains(&it.id))
        .collect();
    let mut missing = Vec::new();
    for id in ids {
        let seen = SeenFile::of_volume(&scope, id)?;
        if found.iter().any(|it| it.id == *id) {
            // Without the file, a second run ends in an error that changes nothing.
            let _ = seen.write();
        } else if plan.complete && !seen.exists() {
            missing.push(id);
        }
    }
    if missing.is_empty() {
        return Ok(found);
    }
    let message = format!(
        "account {} has no {} in {}",
        scope.account_id,
        text::capped_list(&missing, 5),
        scope.region
    );
    let remedy = "Nothing was changed. Check the ids, the credentials and --region, or leave out what has gone.";
    Err(Failure::new(ErrorReason::TargetMismatch, message)
        .with_remedy(remedy)
        .into())
}

pub(super) fn announce(volumes: &[&CloudResource], progress: &ProgressPrinter) {
    for volume in volumes {
        let lost = volume.lost_with_it.join("; ");
        progress.line(&format!(
            "Volume {} is to go: {}. Lost with it: {lost}",
            volume.id, volume.evidence
        ));
    }
}
