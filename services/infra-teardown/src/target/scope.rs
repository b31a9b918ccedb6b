//! Checking ids and names before they reach AWS.

use std::collections::BTreeSet;

use offramp::Failure;
use offramp::infra_teardown::v1::Scope;
use offramp_kinds::capa::is_ec2_id;

const MAX_AWS_NAME_LENGTH: usize = 128;
const MAX_NAMED_VOLUMES: usize = 1000;

/// Checks a scope, and returns it normalised: the VPC id and the region in lower case, and both names filled in.
pub(crate) fn validate(mut scope: Scope) -> Result<Scope, Failure> {
    scope.vpc_id = validate_id("a VPC", "vpc-", &scope.vpc_id)?;
    validate_without_vpc(scope)
}

pub(crate) fn validate_without_vpc(mut scope: Scope) -> Result<Scope, Failure> {
    scope.region = validate_region(&scope.region)?;
    if scope.kubernetes_name.is_empty() {
        scope.kubernetes_name.clone_from(&scope.cluster_name);
    }
    let is_name = |name: &String| {
        (1..=MAX_AWS_NAME_LENGTH).contains(&name.len()) && !name.contains(char::is_control)
    };
    let checks = [
        (
            is_name(&scope.cluster_name) && is_name(&scope.kubernetes_name),
            format!("a cluster's name has 1 to {MAX_AWS_NAME_LENGTH} printable characters"),
        ),
        (
            scope.account_id.is_empty()
                || (scope.account_id.len() == 12
                    && scope.account_id.chars().all(|c| c.is_ascii_digit())),
            format!("{:?} is not an account id of 12 digits", scope.account_id),
        ),
    ];
    checks
        .into_iter()
        .find(|(holds, _)| !holds)
        .map_or(Ok(scope), |(_, problem)| Err(Failure::invalid(problem)))
}

/// The region becomes part of a host's name, so it must be no more than a region.
pub(crate) fn validate_region(region: &str) -> Result<String, Failure> {
    let region = region.trim().to_lowercase();
    let parts: Vec<_> = region.split('-').collect();
    let is_word = |part: &&str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric());
    let is_region = parts.len() >= 3
        && parts.iter().all(is_word)
        && region.len() < 32
        && region.ends_with(|c: char| c.is_ascii_digit());
    if !is_region {
        return Err(Failure::invalid(format!(
            "{region:?} is not a region such as eu-west-1"
        )));
    }
    Ok(region)
}

pub(super) fn validate_volumes(ids: &[String]) -> Result<BTreeSet<String>, Failure> {
    if ids.len() > MAX_NAMED_VOLUMES {
        return Err(Failure::invalid(format!(
            "at most {MAX_NAMED_VOLUMES} volumes can be named"
        )));
    }
    ids.iter()
        .map(|id| validate_id("a volume", "vol-", id))
        .collect()
}

fn validate_id(what: &str, prefix: &str, id: &str) -> Result<String, Failure> {
    let id = id.trim().to_lowercase();
    if !is_ec2_id(prefix, &id) {
        return Err(Failure::invalid(format!(
            "{id:?} is not {what} id such as {prefix}0123456789abcdef0"
        )));
    }
    Ok(id)
}
