//! Requests and room, as the scheduler counts them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// Thousandths of each resource, by name.
pub(crate) type Quantities = BTreeMap<String, i64>;

/// Thousandths of each resource, in the order of `Resources::tracked`. An array is quicker to compare than a map.
pub(crate) type Amounts = [i64; TRACKED];
const TRACKED: usize = 12;
/// The positions of cpu and memory in `Amounts`.
pub(crate) const CPU: usize = 1;
pub(crate) const MEMORY: usize = 2;

/// The names behind `Amounts`: the usual ones, then whatever else pods request, such as GPUs.
pub(crate) struct Resources<'a> {
    pub tracked: Vec<&'a str>,
    /// Requested resources that do not fit in `Amounts`. The forecast ignores them, and says so.
    pub untracked: Vec<&'a str>,
}

impl<'a> Resources<'a> {
    pub(crate) fn among(requests: impl Iterator<Item = &'a Quantities>) -> Self {
        let mut tracked = vec!["pods", "cpu", "memory"];
        let names = requests.flat_map(Quantities::keys).map(String::as_str);
        let further: BTreeSet<&str> = names.filter(|name| !tracked.contains(name)).collect();
        tracked.extend(further);
        let untracked = tracked.split_off(tracked.len().min(TRACKED));
        Self { tracked, untracked }
    }

    pub(crate) fn amounts(&self, quantities: &Quantities) -> Amounts {
        let mut amounts = Amounts::default();
        for (amount, name) in amounts.iter_mut().zip(&self.tracked) {
            *amount = quantities.get(*name).copied().unwrap_or(0);
        }
        amounts
    }
}

pub(crate) fn parse(quantities: Option<&BTreeMap<String, Quantity>>) -> Quantities {
    let entries = quantities.into_iter().flatten();
    entries
        .map(|(name, quantity)| (name.clone(), thousandths(&quantity.0)))
        .filter(|(_, amount)| *amount > 0)
        .collect()
}

pub(crate) fn add(total: &mut Amounts, more: &Amounts) {
    for (total, more) in total.iter_mut().zip(more) {
        *total = total.saturating_add(*more);
    }
}

pub(crate) fn subtract(total: &mut Amounts, less: &Amounts) {
    for (total, less) in total.iter_mut().zip(less) {
        *total = total.saturating_sub(*less);
    }
}

/// The first resource of which there is too little.
pub(crate) fn first_shortage(room: &Amounts, requests: &Amounts) -> Option<usize> {
    (0..TRACKED).find(|at| requests[*at] > 0 && requests[*at] > room[*at])
}

/// Parses a quantity such as `250m` or `2Gi`. The API server validates quantities, so a malformed one is no error here,
/// and counts as 0.
pub fn thousandths(quantity: &str) -> i64 {
    let (number, suffix) = quantity.split_at(
        quantity
            .trim_end_matches(|c: char| c.is_ascii_alphabetic())
            .len(),
    );
    let power = |letter: char| {
        "KMGTPE"
            .find(letter.to_ascii_uppercase())
            .and_then(|at| i32::try_from(at + 1).ok())
            .unwrap_or(0)
    };
    let scale = match (suffix, suffix.chars().next()) {
        ("n", _) => 1e-9,
        ("u", _) => 1e-6,
        ("m", _) => 1e-3,
        (_, Some(letter)) if suffix.ends_with('i') => 1024_f64.powi(power(letter)),
        (_, Some(letter)) => 1000_f64.powi(power(letter)),
        (_, None) => 1.0,
    };
    (number.parse::<f64>().unwrap_or(0.0) * scale * 1000.0).round() as i64
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_are_read_in_thousandths() {
        let cases = [
            ("2", 2000),
            ("250m", 250),
            ("1.5", 1500),
            ("1Ki", 1_024_000),
            ("1k", 1_000_000),
            ("2Mi", 2_097_152_000),
            ("1e3", 1_000_000),
            ("x", 0),
        ];
        for (quantity, expected) in cases {
            assert_eq!(super::thousandths(quantity), expected, "{quantity}");
        }
    }
}
