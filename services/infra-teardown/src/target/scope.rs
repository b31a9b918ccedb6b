//! Checking ids and names before they reach AWS.

use offramp::Failure;
use offramp::infra_teardown::v1::Scope;

const MAX_AWS_NAME_LENGTH: usize = 128;

/// Checks a scope, and returns it normalised: the VPC id and the region in lower case, and both names filled in.
pub(crate) fn validate(mut scope: Scope) -> Result<Scope, Failure> {
    scope.vpc_id = scope.vpc_id.trim().to_lowercase();
    scope.region = validate_region(&scope.region)?;
    if scope.kubernetes_name.is_empty() {
        scope.kubernetes_name.clone_from(&scope.cluster_name);
    }
    let is_name = |name: &String| {
        (1..=MAX_AWS_NAME_LENGTH).contains(&name.len()) && !name.contains(char::is_control)
    };
    let checks = [
        (
            is_id("vpc-", &scope.vpc_id),
            format!(
                "{:?} is not a VPC id such as vpc-0123456789abcdef0",
                scope.vpc_id
            ),
        ),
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

/// Whether `id` is an EC2 id: the prefix, then 8 or 17 hexadecimal digits.
pub(crate) fn is_id(prefix: &str, id: &str) -> bool {
    id.strip_prefix(prefix).is_some_and(|digits| {
        matches!(digits.len(), 8 | 17) && digits.chars().all(|c| c.is_ascii_hexdigit())
    })
}
