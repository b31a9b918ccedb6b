//! What else goes by a pod's labels: network policies, the policies of meshes, and webhooks on evictions.
//!
//! A pod that leaves a policy's selector is unprotected or cut off. So wherever a rule cannot be read exactly, it is taken
//! to notice.

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};
use offramp::ObjectRef;
use offramp_kinds::reference;
use serde_json::{Value, json};

use crate::{Labels, selector};

/// The custom resources that are read, by API group.
pub const POLICY_KINDS: [(&str, &[&str]); 9] = [
    (
        "cilium.io",
        &[
            "ciliumnetworkpolicies",
            "ciliumclusterwidenetworkpolicies",
            "ciliumegressgatewaypolicies",
        ],
    ),
    (
        "crd.antrea.io",
        &[
            "networkpolicies",
            "clusternetworkpolicies",
            "groups",
            "clustergroups",
        ],
    ),
    (
        "crd.projectcalico.org",
        &["networkpolicies", "globalnetworkpolicies"],
    ),
    ("kuma.io", &["meshtrafficpermissions"]),
    ("networking.istio.io", &["sidecars", "envoyfilters"]),
    (
        "networking.k8s.aws",
        &["clusternetworkpolicies", "applicationnetworkpolicies"],
    ),
    ("policy.linkerd.io", &["servers"]),
    (
        "policy.networking.k8s.io",
        &[
            "adminnetworkpolicies",
            "baselineadminnetworkpolicies",
            "clusternetworkpolicies",
        ],
    ),
    (
        "security.istio.io",
        &[
            "authorizationpolicies",
            "peerauthentications",
            "requestauthentications",
        ],
    ),
];
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug)]
pub struct LabelRule {
    pub object: ObjectRef,
    /// The namespaces of the pods that it may be about.
    namespaces: Selector,
    test: Test,
}

#[derive(Clone, Debug)]
enum Test {
    Selector(Selector),
    /// In Calico's own language.
    Expression(String),
    /// A webhook reads the pod itself, so any label may matter. This is its `objectSelector`.
    Webhook(Selector),
}

impl LabelRule {
    /// One for the pods that the policy applies to, and one for each of their peers.
    pub fn of_network_policy(policy: &NetworkPolicy) -> Vec<Self> {
        let object = reference(policy);
        let rule = |(namespaces, pods): (Option<&LabelSelector>, Selector)| Self {
            object: object.clone(),
            namespaces: match namespaces {
                Some(_) => selector::from_object(namespaces).unwrap_or_default(),
                None => {
                    Expression::Equal(NAMESPACE_NAME.to_owned(), object.namespace.clone()).into()
                }
            },
            test: Test::Selector(pods),
        };
        let selectors = selector::in_policy(policy);
        selectors
            .filter(|it| !it.1.selects_all())
            .map(rule)
            .collect()
    }

    /// For an object of the [`POLICY_KINDS`]. They all spell a selector in one of a few ways, wherever they put it. Which
    /// namespaces it reaches differs by kind and by the mesh's settings, so each is taken to reach all.
    pub fn of_custom_policy(object: &ObjectRef, content: &Value) -> Vec<Self> {
        let mut tests = Vec::new();
        for field in ["spec", "specs"] {
            find_selectors(field, &content[field], &mut tests);
        }
        let rule = |test| Self {
            object: object.clone(),
            namespaces: Selector::default(),
            test,
        };
        tests.into_iter().map(rule).collect()
    }

    /// None unless the webhook is asked about evictions.
    pub fn of_webhook(
        configuration: &ObjectRef,
        rules: &[RuleWithOperations],
        namespaces: Option<&LabelSelector>,
        objects: Option<&LabelSelector>,
    ) -> Option<Self> {
        let is_on_evictions =
            |rule| crate::webhook::covers(rule, ("CREATE", "", "pods", "eviction"));
        rules.iter().any(is_on_evictions).then(|| Self {
            object: configuration.clone(),
            namespaces: selector::from_object(namespaces).unwrap_or_default(),
            test: Test::Webhook(selector::from_object(objects).unwrap_or_default()),
        })
    }

    /// Those of `rules` that may be about the pods of the namespace with this name and these labels.
    pub fn in_namespace(rules: &[Self], name: &str, mut labels: Labels) -> Vec<Self> {
        labels.insert(NAMESPACE_NAME.to_owned(), name.to_owned());
        rules
            .iter()
            .filter(|it| it.namespaces.matches(&labels))
            .cloned()
            .collect()
    }

    /// `after` lacks some of the labels of `before`.
    pub(super) fn notices(&self, before: &Labels, after: &Labels) -> bool {
        match &self.test {
            Test::Selector(selector) => selector.matches(before) != selector.matches(after),
            Test::Webhook(objects) => objects.matches(before) || objects.matches(&Labels::new()),
            Test::Expression(text) => {
                let words = Vec::from_iter(
                    text.split(|c: char| !c.is_alphanumeric() && !"-_./".contains(c)),
                );
                let has = |word: &str| words.contains(&word);
                // A comparison with other values gives the same answer with and without the label.
                let is_loose = ["has", "contains", "with"].into_iter().any(has);
                let mut removed = before.iter().filter(|it| !after.contains_key(it.0));
                removed.any(|(key, value)| has(key) && (is_loose || has(value)))
            }
        }
    }
}

fn find_selectors(field: &str, value: &Value, found: &mut Vec<Test>) {
    let name = field.to_lowercase();
    if name.contains("namespace") || name.contains("node") {
        return;
    }
    match value {
        Value::String(text) if name.ends_with("selector") => {
            found.push(Test::Expression(text.clone()))
        }
        Value::Array(items) => items.iter().for_each(|it| find_selectors(field, it, found)),
        Value::Object(_) if matches!(field, "labels" | "tags") => {
            found.extend(pod_selector(json!({"matchLabels": value})))
        }
        Value::Object(it)
            if it.contains_key("matchLabels") || it.contains_key("matchExpressions") =>
        {
            found.extend(pod_selector(value.clone()));
        }
        Value::Object(fields) => fields
            .iter()
            .for_each(|(field, it)| find_selectors(field, it, found)),
        _ => {}
    }
}

/// Cilium may put a source before a label's key, and Cilium and Kuma add labels that the pod's object does not have. A term
/// about one of those is dropped, so the selector matches more.
fn pod_selector(value: Value) -> Option<Test> {
    let own_key = |key: &str| {
        let key = key.trim_start_matches("k8s:").trim_start_matches("any:");
        let is_added = [
            "io.kubernetes.pod.",
            "io.cilium.",
            "kuma.io/",
            "k8s.kuma.io/",
        ]
        .iter()
        .any(|it| key.starts_with(it));
        (!is_added).then(|| key.to_owned())
    };
    let written: LabelSelector = serde_json::from_value(value).ok()?;
    let labels = written.match_labels.into_iter().flatten();
    let expressions = written
        .match_expressions
        .into_iter()
        .flatten()
        .filter_map(|mut it| {
            it.key = own_key(&it.key)?;
            Some(it)
        });
    let own = LabelSelector {
        match_labels: Some(
            labels
                .filter_map(|(key, value)| Some((own_key(&key)?, value)))
                .collect(),
        ),
        match_expressions: Some(expressions.collect()),
    };
    Selector::try_from(own).ok().map(Test::Selector)
}
