//! The webhooks and admission policies that have a say in a request that a move needs.

use k8s_openapi::api::admissionregistration::v1::{
    MatchResources, MutatingWebhookConfiguration, NamedRuleWithOperations, RuleWithOperations,
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding, ValidatingWebhook,
    ValidatingWebhookConfiguration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use offramp::ObjectRef;
use offramp_disruption::selector;
use offramp_kinds::reference;
use serde::Serialize;

use super::cel::{self, Expression};
use super::{Attempt, Request};
use crate::snapshot::{Snapshot, bytes_of};

/// One webhook, or one binding of a policy that denies.
#[derive(Serialize)]
pub(crate) struct Guard {
    /// The webhook's configuration, or the policy.
    pub object: ObjectRef,
    /// Of the webhook or the binding.
    pub name: String,
    /// None for a policy.
    pub server: Option<Server>,
    pub fails_closed: bool,
    pub requests: Vec<Request>,
    /// One of its expressions looks at who asks.
    pub looks_at_caller: bool,
    namespaces: Selector,
    objects: Selector,
    conditions: Vec<Expression>,
    /// It is limited to objects of certain names, or spares some.
    has_names: bool,
    validations: Vec<Expression>,
}

#[derive(PartialEq, Serialize)]
pub(crate) enum Server {
    Service(ObjectRef),
    Url(String),
}

impl Guard {
    /// Whether the API server would put the request to it. None if that is unknown.
    pub(crate) fn intercepts(&self, attempt: &Attempt) -> Option<bool> {
        // No namespace selector spares an object that has no namespace.
        let is_in_scope = || {
            attempt
                .namespace
                .is_none_or(|it| self.namespaces.matches(it.1))
        };
        if !self.requests.contains(&attempt.request) || !is_in_scope() {
            return Some(false);
        }
        let is_selected = match attempt.labels {
            Some(labels) => Some(self.objects.matches(labels)),
            None => self.objects.selects_all().then_some(true),
        };
        let conditions = self.conditions.iter().map(|it| it.evaluate(attempt));
        let is_named = (!self.has_names).then_some(true);
        cel::all([is_selected, is_named].into_iter().chain(conditions))
    }

    /// Whether it admits a request that it is asked about. That is never known of a webhook.
    pub(crate) fn admits(&self, attempt: &Attempt) -> Option<bool> {
        let validations = self.validations.iter().map(|it| it.evaluate(attempt));
        cel::all(validations).filter(|_| self.server.is_none())
    }

    pub(crate) fn service(&self) -> Option<&ObjectRef> {
        match &self.server {
            Some(Server::Service(service)) => Some(service),
            _ => None,
        }
    }
}

impl Snapshot {
    pub fn add_validating_webhooks(&mut self, configuration: ValidatingWebhookConfiguration) {
        let object = reference(&configuration);
        for hook in configuration.webhooks.into_iter().flatten() {
            self.add_webhook(&object, hook);
        }
    }

    pub fn add_mutating_webhooks(&mut self, configuration: MutatingWebhookConfiguration) {
        let object = reference(&configuration);
        for hook in configuration.webhooks.into_iter().flatten() {
            // The two kinds are separate types, but have the same fields as far as a forecast reads them.
            let alike = ValidatingWebhook {
                name: hook.name,
                failure_policy: hook.failure_policy,
                client_config: hook.client_config,
                rules: hook.rules,
                namespace_selector: hook.namespace_selector,
                object_selector: hook.object_selector,
                match_conditions: hook.match_conditions,
                ..ValidatingWebhook::default()
            };
            self.add_webhook(&object, alike);
        }
    }

    fn add_webhook(&mut self, configuration: &ObjectRef, hook: ValidatingWebhook) {
        let rules = hook.rules.unwrap_or_default();
        let conditions = hook.match_conditions.into_iter().flatten();
        let conditions: Vec<_> = conditions
            .map(|it| Expression::new(&it.expression))
            .collect();
        let server = match hook.client_config.service {
            Some(it) => Server::Service(ObjectRef::new("Service", it.namespace, it.name)),
            None => Server::Url(hook.client_config.url.unwrap_or_default()),
        };
        self.add_guard(Guard {
            object: configuration.clone(),
            name: hook.name,
            server: Some(server),
            fails_closed: hook.failure_policy.as_deref() != Some("Ignore"),
            requests: Request::all()
                .filter(|it| rules.iter().any(|rule| it.is_covered_by(rule)))
                .collect(),
            looks_at_caller: conditions.iter().any(Expression::looks_at_caller),
            namespaces: all_of([&hook.namespace_selector]),
            objects: all_of([&hook.object_selector]),
            conditions,
            has_names: false,
            validations: Vec::new(),
        });
    }

    /// Does nothing unless the binding is the policy's, and denies.
    pub fn add_policy(
        &mut self,
        policy: &ValidatingAdmissionPolicy,
        binding: &ValidatingAdmissionPolicyBinding,
    ) {
        let (Some(spec), Some(bound)) = (&policy.spec, &binding.spec) else {
            return;
        };
        let denies = bound
            .validation_actions
            .iter()
            .flatten()
            .any(|it| it == "Deny");
        if !denies || bound.policy_name != policy.metadata.name {
            return;
        }
        let scopes = [&spec.match_constraints, &bound.match_resources]
            .map(|it| it.clone().unwrap_or_default());
        let rules = scopes
            .iter()
            .flat_map(|it| [&it.resource_rules, &it.exclude_resource_rules]);
        let conditions: Vec<_> = spec
            .match_conditions
            .iter()
            .flatten()
            .map(|it| Expression::new(&it.expression))
            .collect();
        let validations: Vec<_> = spec
            .validations
            .iter()
            .flatten()
            .map(|it| Expression::new(&it.expression))
            .collect();
        let variables = spec.variables.iter().flatten();
        let variables: Vec<_> = variables
            .map(|it| Expression::new(&it.expression))
            .collect();
        self.add_guard(Guard {
            object: reference(policy),
            name: binding.name_any(),
            server: None,
            fails_closed: false,
            requests: Request::all()
                .filter(|it| scopes.iter().all(|scope| is_in(*it, scope)))
                .collect(),
            looks_at_caller: conditions
                .iter()
                .chain(&validations)
                .chain(&variables)
                .any(Expression::looks_at_caller),
            namespaces: all_of(scopes.iter().map(|it| &it.namespace_selector)),
            objects: all_of(scopes.iter().map(|it| &it.object_selector)),
            conditions,
            has_names: rules
                .flatten()
                .flatten()
                .any(|it| it.resource_names.is_some()),
            validations,
        });
    }

    fn add_guard(&mut self, guard: Guard) {
        if !guard.requests.is_empty() {
            let expressions = guard.conditions.iter().chain(&guard.validations);
            self.bytes += bytes_of(&guard)
                + expressions
                    .map(Expression::bytes_once_compiled)
                    .sum::<usize>();
            self.admission.guards.push(guard);
        }
    }
}

fn all_of<'a>(selectors: impl IntoIterator<Item = &'a Option<LabelSelector>>) -> Selector {
    let parse = |it: &Option<_>| selector::from_object(it.as_ref()).unwrap_or_default();
    selectors.into_iter().flat_map(parse).collect()
}

/// A binding with no rules takes all that its policy does.
fn is_in(request: Request, scope: &MatchResources) -> bool {
    let covers = |rule: &NamedRuleWithOperations| {
        request.is_covered_by(&RuleWithOperations {
            api_groups: rule.api_groups.clone(),
            api_versions: rule.api_versions.clone(),
            operations: rule.operations.clone(),
            resources: rule.resources.clone(),
            scope: rule.scope.clone(),
        })
    };
    let mut exclusions = scope.exclude_resource_rules.iter().flatten();
    scope
        .resource_rules
        .as_ref()
        .is_none_or(|rules| rules.iter().any(covers))
        && !exclusions.any(|rule| rule.resource_names.is_none() && covers(rule))
}
