//! Label selectors, from objects and from the command line. Both refuse what Kubernetes would refuse.

use std::collections::BTreeSet;

use k8s_openapi::api::{core::v1::Service, networking::v1::NetworkPolicy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector};
use offramp::ObjectRef;
use offramp_kinds::reference;

/// An absent selector matches everything.
pub fn from_object(selector: Option<&LabelSelector>) -> Result<Selector, String> {
    let selector = selector.cloned().unwrap_or_default();
    for (key, value) in selector.match_labels.iter().flatten() {
        check_key(key).and(check_value(value))?;
    }
    for requirement in selector.match_expressions.iter().flatten() {
        let values = requirement.values.as_deref().unwrap_or_default();
        check_key(&requirement.key)?;
        values
            .iter()
            .try_for_each(|value| check_value(value).map(drop))?;
        let needs_values = matches!(requirement.operator.as_str(), "In" | "NotIn");
        let has_values = !values.is_empty();
        if needs_values != has_values {
            return Err(format!(
                "the operator {:?} does not go with {} values",
                requirement.operator,
                values.len()
            ));
        }
    }
    Selector::try_from(selector).map_err(|error| error.to_string())
}

pub fn of_service(service: &Service) -> Option<(ObjectRef, Selector)> {
    let labels = service.spec.as_ref()?.selector.clone()?;
    let terms = labels
        .into_iter()
        .map(|(key, value)| Expression::Equal(key, value));
    Some((reference(service), terms.collect()))
}

/// A policy selects the pods that it applies to, and also their peers. Each selector comes with that of its namespaces,
/// which is None for the policy's own.
pub fn in_policy(
    policy: &NetworkPolicy,
) -> impl Iterator<Item = (Option<&LabelSelector>, Selector)> {
    policy.spec.iter().flat_map(|spec| {
        let sources = spec.ingress.iter().flatten().map(|rule| &rule.from);
        let destinations = spec.egress.iter().flatten().map(|rule| &rule.to);
        let peers = sources.chain(destinations).flatten().flatten();
        peers
            .map(|peer| (peer.namespace_selector.as_ref(), &peer.pod_selector))
            .chain([(None, &spec.pod_selector)])
            .filter_map(|(namespaces, pods)| Some((namespaces, from_object(pods.as_ref()).ok()?)))
    })
}

pub fn of_policy(policy: &NetworkPolicy) -> impl Iterator<Item = (ObjectRef, Selector)> {
    in_policy(policy).map(|(_, selector)| (reference(policy), selector))
}

/// The labels that everything selected has.
pub fn required_labels(selector: &Selector) -> impl Iterator<Item = (String, String)> + use<> {
    selector.clone().into_iter().filter_map(|term| match term {
        Expression::Equal(key, value) => Some((key, value)),
        Expression::In(key, mut values) if values.len() == 1 => Some((key, values.pop_first()?)),
        _ => None,
    })
}

/// The values that the selector compares the label `key` with. None if it does not look at that label.
pub fn values_for(selector: &Selector, key: &str) -> Option<BTreeSet<String>> {
    use Expression::{DoesNotExist, Equal, Exists, In, NotEqual, NotIn};
    let terms = selector.clone().into_iter().map(|term| match term {
        In(key, values) | NotIn(key, values) => (key, values),
        Equal(key, value) | NotEqual(key, value) => (key, [value].into()),
        Exists(key) | DoesNotExist(key) => (key, BTreeSet::new()),
    });
    let values = terms.filter_map(|(found, values)| (found == key).then_some(values));
    values.reduce(|all, more| &all | &more)
}

/// kubectl's syntax: `a=b,c!=d,e in (f,g),h,!i`. kube has no parser for it.
pub fn parse(text: &str) -> Result<Selector, String> {
    if text.trim().is_empty() {
        return Ok(Selector::default());
    }
    // A comma separates terms, except inside the parentheses of a set.
    let mut in_set = false;
    let separates = |c: char| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    };
    text.split(separates)
        .map(|term| parse_term(term.trim()))
        .collect()
}

fn parse_term(term: &str) -> Result<Expression, String> {
    if let Some((head, set)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = set
            .split(',')
            .map(|value| check_value(value.trim()))
            .collect::<Result<BTreeSet<_>, _>>()?;
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, "in"] => Ok(Expression::In(check_key(key)?, values)),
            [key, "notin"] => Ok(Expression::NotIn(check_key(key)?, values)),
            _ => Err(format!("{term:?} is not KEY in (...) or KEY notin (...)")),
        };
    }
    if let Some((key, value)) = term.split_once("!=") {
        return Ok(Expression::NotEqual(
            check_key(key.trim())?,
            check_value(value.trim())?,
        ));
    }
    if let Some((key, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Ok(Expression::Equal(
            check_key(key.trim())?,
            check_value(value.trim())?,
        ));
    }
    match term.strip_prefix('!') {
        Some(key) => check_key(key.trim()).map(Expression::DoesNotExist),
        None => check_key(term).map(Expression::Exists),
    }
}

fn is_word(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || "-_.".contains(c))
}

fn check_key(key: &str) -> Result<String, String> {
    if key.splitn(2, '/').all(is_word) {
        Ok(key.to_owned())
    } else {
        Err(format!("{key:?} is not a label key"))
    }
}

fn check_value(value: &str) -> Result<String, String> {
    let valid = value.is_empty() || (is_word(value) && value.len() <= 63);
    if valid {
        Ok(value.to_owned())
    } else {
        Err(format!("{value:?} is not a label value"))
    }
}

/// The selector that requires these labels, as kubectl takes it.
pub fn text_of(labels: &crate::Labels) -> String {
    let terms = labels.iter().map(|(key, value)| format!("{key}={value}"));
    terms.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use kube::core::SelectorExt;

    use super::*;

    #[test]
    fn reads_kubectl_syntax() {
        let labels = [
            ("app".to_owned(), "web".to_owned()),
            ("a.io/tier".to_owned(), "1".to_owned()),
        ]
        .into();
        let cases = [
            ("", true),
            ("app=web", true),
            ("app == web , a.io/tier", true),
            ("app!=web", false),
            ("zone!=a", true),
            ("app in (db, web),!zone", true),
            ("app notin (db,web)", false),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(text).unwrap().matches(&labels), expected, "{text}");
        }
    }

    #[test]
    fn a_label_is_found_by_its_key_and_not_by_its_text() {
        let cases = [
            ("app=hash,hash-2=a", None),
            ("!hash", Some("")),
            ("hash in (a,b),hash!=c,app=d", Some("abc")),
        ];
        for (text, expected) in cases {
            let values = values_for(&parse(text).unwrap(), "hash").map(String::from_iter);
            assert_eq!(values.as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn a_typo_never_selects_more() {
        for text in [
            ",",
            "app=web,",
            "=web",
            "app in (web",
            "app within (web)",
            "app=we b",
            "app>1",
            "!",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
