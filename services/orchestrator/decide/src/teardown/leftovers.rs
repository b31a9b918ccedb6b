//! What a record says about the resources that are left, and about what they cost.

use offramp::infra_teardown::v1::{Cleanup, CloudResource, ResourceClass};
use offramp::text;
use offramp_kinds::kubectl;
use offramp_kinds::records::{Leftover, TeardownStatus};

use crate::status_fields::MAX_LISTED;

const MAX_CLEANUPS: usize = 20;
/// The message is also an Event's note, which holds 1,000 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;

pub(super) fn record(
    status: &mut TeardownStatus,
    mut resources: Vec<CloudResource>,
    cleanups: &[Cleanup],
) {
    resources.retain(|it| it.class() != ResourceClass::Foreign);
    resources.sort_by_key(|it| !it.costs_money);
    status.billed_count = resources
        .iter()
        .filter(|it| it.costs_money)
        .count()
        .try_into()
        .ok();
    status.cleanups = cleanups
        .iter()
        .take(MAX_CLEANUPS)
        .map(Cleanup::remedy)
        .collect();
    let leftover = |resource: CloudResource| Leftover {
        class: format!("{:?}", resource.class()),
        kind: resource.kind,
        id: resource.id,
        evidence: resource.evidence,
    };
    status.leftovers = resources
        .into_iter()
        .take(MAX_LISTED)
        .map(leftover)
        .collect();
}

/// What still costs money, with as many of the commands as fit.
pub(super) fn bill(status: &TeardownStatus) -> String {
    let count = match status.billed_count {
        None => {
            return format!(
                "AWS could not be read in full, so the bill is unknown. {}",
                audit(status)
            );
        }
        Some(0) => return "nothing that is left in AWS costs money".to_owned(),
        Some(count) => count as usize,
    };
    let mut message = format!("AWS still charges for {}.", text::count(count, "resource"));
    let rest = format!(" {}", audit(status));
    let mut has_all = !status.cleanups.is_empty();
    for cleanup in &status.cleanups {
        has_all = message.len() + cleanup.len() + rest.len() + 2 <= MAX_MESSAGE_BYTES;
        if !has_all {
            break;
        }
        message += &format!(" {cleanup}.");
    }
    if has_all { message } else { message + &rest }
}

/// For a Cluster that offramp lets go of, with no further look.
pub(super) fn release(status: &TeardownStatus) -> String {
    match status.billed_count {
        None => String::new(),
        Some(_) if status.provider_gone_time.is_some() => bill(status),
        Some(_) => format!(
            "offramp let go before the provider had finished, so some leftovers may have gone since. {}",
            audit(status)
        ),
    }
}

/// The Cluster has gone and AWS cannot be read, so an earlier listing may no longer be true. Returns the message.
pub(super) fn forget(status: &mut TeardownStatus) -> String {
    status.leftovers.clear();
    status.tenants.clear();
    doubt_bill(status);
    bill(status)
}

/// The last listing is old or partial, so it does not show what costs money now.
pub(super) fn doubt_bill(status: &mut TeardownStatus) {
    status.cleanups.clear();
    status.billed_count = None;
}

fn audit(status: &TeardownStatus) -> String {
    let place = status.scope.iter().flat_map(|it| {
        [
            "--region",
            &it.region,
            "--cluster-name",
            &it.kubernetes_name,
        ]
    });
    let words: Vec<_> = ["offramp", "leaks"].into_iter().chain(place).collect();
    let account = status.scope.as_ref().map_or("", |it| &it.account_id);
    format!(
        "To list what is left, with credentials for account {account}: {}",
        kubectl::command(&words)
    )
}
