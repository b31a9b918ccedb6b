//! Checking ids and names before they reach AWS.

use offramp::Failure;
use offramp::infra_teardown::v1::Scope;

const MAX_NAME_LENGTH: usize = 128;

pub(super) fn validate(mut scope: Scope) -> Result<Scope, Failure> {
    (scope.vpc_id, scope.region) = (
        scope.vpc_id.trim().to_lowercase(),
        scope.region.trim().to_lowercase(),
    );
    if scope.kubernetes_name.is_empty() {
        scope.kubernetes_name.clone_from(&scope.cluster_name);
    }
    let parts: Vec<_> = scope.region.split('-').collect();
    let is_region = parts.len() >= 3
        && scope.region.len() < 32
        && parts
            .iter()
            .all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric()));
    let is_name = |name: &String| {
        (1..=MAX_NAME_LENGTH).contains(&name.len()) && !name.contains(char::is_control)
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
            is_region && scope.region.ends_with(|c: char| c.is_ascii_digit()),
            format!("{:?} is not a region such as eu-west-1", scope.region),
        ),
        (
            is_name(&scope.cluster_name) && is_name(&scope.kubernetes_name),
            format!("a cluster's name has 1 to {MAX_NAME_LENGTH} printable characters"),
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

pub(crate) fn is_id(prefix: &str, id: &str) -> bool {
    id.strip_prefix(prefix).is_some_and(|digits| {
        matches!(digits.len(), 8 | 17) && digits.chars().all(|c| c.is_ascii_hexdigit())
    })
}
