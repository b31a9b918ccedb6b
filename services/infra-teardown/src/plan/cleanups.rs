//! The commands with which a person can remove what a dead cluster has left.
//!
//! offramp's own teardown is offered wherever it would work, because it previews and checks again. Otherwise the command
//! is the AWS CLI's. What somebody may depend on gets no command.

use std::collections::{BTreeMap, HashMap};

use offramp::infra_teardown::v1::{Cleanup, Scope, TeardownOptions};
use offramp::{ObjectRef, text};
use offramp_kinds::kubectl::quote;

use super::keep::AUTO_SCALING_TAG;
use super::makers::{has_csi_marks, stack_of};
use super::tags::STACK_TAG;
use super::volumes::{Reclaim, was_made_for};
use super::{GraphNode, Judge, Network, Plan, Terms, aws_cli};
use crate::inventory::{Inventory, Kind, Resource};
use crate::target::{validate, validate_without_vpc};

/// So that one command fits into an Event.
const VOLUMES_PER_COMMAND: usize = 20;
const MAY_SERVE: &str = "pods on its instances may still be serving";

/// In the order in which to run them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// A teardown deletes nothing while one of these is left.
    SignsOfLife,
    Teardown,
    TrustingTeardown,
    /// By kind, from the bottom of the dependency graph up.
    Single(std::cmp::Reverse<Kind>),
    /// These import the outputs of the cluster's stack, which cannot go until they have.
    OtherStacks,
    ClusterStack,
    /// The command still lacks the volumes' ids.
    Volumes,
    NoCommand,
}

/// The stage, the command and the caution. Resources that have the same one share a cleanup.
type Step = (Stage, String, String);

struct Ways<'a> {
    plan: &'a Plan,
    own: HashMap<&'a str, &'a GraphNode>,
    /// As `teardown --vpc` would judge with no opt-in, with those for instances and protection, and with all three.
    plain: Judge,
    opted: Judge,
    trusting: Judge,
    tenants: Vec<ObjectRef>,
    /// What somebody else has a claim on, and why. No command may take one of these along.
    claimed: Vec<(&'a Resource, String)>,
    /// With the opt-ins that it needs.
    teardown: Option<(String, &'static str)>,
}

/// For the wanted ones of the cluster's resources. The caller must know that the cluster is dead.
pub(crate) fn find(
    plan: &Plan,
    inventory: &Inventory,
    is_wanted: impl Fn(&GraphNode) -> bool,
) -> Vec<Cleanup> {
    let wanted: Vec<_> = plan.own_nodes().filter(|node| is_wanted(node)).collect();
    if wanted.is_empty() {
        return Vec::new();
    }
    let ways = Ways::new(plan, inventory);
    let mut steps = BTreeMap::<Step, Vec<String>>::new();
    for node in wanted {
        steps
            .entry(ways.step(node))
            .or_default()
            .push(node.resource.id.clone());
    }
    let mut cleanups = Vec::new();
    for ((stage, command, caution), ids) in steps {
        let takes_ids = stage == Stage::Volumes;
        cleanups.extend(
            ids.chunks(if takes_ids {
                VOLUMES_PER_COMMAND
            } else {
                usize::MAX
            })
            .map(|ids| Cleanup {
                command: if takes_ids {
                    format!("{command} {}", quote(&ids.join(",")))
                } else {
                    command.clone()
                },
                resource_ids: ids.to_vec(),
                caution: caution.clone(),
            }),
        );
    }
    cleanups
}

/// None where teardown would refuse the scope: there is no VPC, or a tag holds no usable name.
pub(crate) fn teardown_command(scope: &Scope) -> Option<String> {
    let scope = validate(scope.clone()).ok()?;
    Some(format!(
        "kubectl offramp teardown --vpc {} {}",
        scope.vpc_id,
        place_flags(&scope)
    ))
}

fn place_flags(scope: &Scope) -> String {
    let mut flags = format!("--cluster-name {}", quote(&scope.cluster_name));
    if scope.kubernetes_name != scope.cluster_name {
        flags += &format!(" --eks-cluster-name {}", quote(&scope.kubernetes_name));
    }
    format!(
        "{flags} --region {} --account {}",
        scope.region, scope.account_id
    )
}

fn others_claim(resource: &Resource, judge: &Judge) -> Option<String> {
    let for_targets = judge
        .reason_to_keep_for_targets(resource)
        .map(|(why, _)| why);
    let by_tag = || {
        judge
            .names
            .claims(resource)
            .objection()
            .map(|tag| format!("it has tag {tag}"))
    };
    let for_volume = || {
        judge
            .endangered_volumes
            .get(&resource.id)
            .map(|it| format!("terminating it would destroy {it}"))
    };
    for_targets.or_else(by_tag).or_else(for_volume)
}

fn no_command(why: impl Into<String>) -> Step {
    (Stage::NoCommand, String::new(), why.into())
}

impl<'a> Ways<'a> {
    fn new(plan: &'a Plan, inventory: &Inventory) -> Self {
        let terms = &plan.judge.terms;
        let judge = |opts_in: bool, trust_cluster_tags: bool| {
            let terms = Terms {
                scope: terms.scope.clone(),
                options: TeardownOptions {
                    terminate_instances: opts_in,
                    delete_protected: opts_in,
                    trust_cluster_tags,
                    delete_volumes: false,
                },
                network: Network::Delete,
                noted_volumes: terms.noted_volumes.clone(),
                ..Terms::default()
            };
            Judge::new(inventory, &terms)
        };
        let (plain, opted, trusting) = (judge(false, false), judge(true, false), judge(true, true));
        let resources = || plan.nodes.iter().map(|node| &node.resource);
        let needs_opt_in = |kind: Kind| {
            resources().any(|it| {
                it.kind == kind && opted.verdict(it).is_owned() && !plain.verdict(it).is_owned()
            })
        };
        let teardown = teardown_command(&terms.scope).map(|mut command| {
            if needs_opt_in(Kind::LoadBalancer) {
                command += " --delete-protected";
            }
            match needs_opt_in(Kind::Instance) {
                true => (command + " --terminate-instances", MAY_SERVE),
                false => (command, ""),
            }
        });
        let tenants = resources().filter(|it| trusting.is_tenant(it, &trusting.verdict(it)));
        Self {
            plan,
            own: plan
                .own_nodes()
                .map(|node| (node.resource.id.as_str(), node))
                .collect(),
            tenants: tenants.map(Resource::reference).collect(),
            claimed: plan
                .own_nodes()
                .filter_map(|it| Some((&it.resource, others_claim(&it.resource, &trusting)?)))
                .collect(),
            teardown,
            plain,
            opted,
            trusting,
        }
    }

    fn step(&self, node: &GraphNode) -> Step {
        let resource = &node.resource;
        let judge = &self.plan.judge;
        let parent = match resource.kind {
            Kind::NetworkInterface if !resource.interface.outlives_instance => {
                judge.parent_of(resource)
            }
            Kind::Volume => judge.doomed_with(resource),
            _ => None,
        };
        if let Some(parent) = parent.and_then(|it| self.own.get(it.id.as_str())) {
            return self.step(parent);
        }
        if let Some(why) = self.reason_to_offer_nothing(node) {
            return no_command(why);
        }
        let region = &judge.terms.scope.region;
        if let Some(name) = stack_of(resource, &node.verdict) {
            // A later cluster may take the stack's name, but not its id.
            let stack = quote(resource.tag("aws:cloudformation:stack-id").unwrap_or(name));
            return (
                if name.ends_with("-cluster") {
                    Stage::ClusterStack
                } else {
                    Stage::OtherStacks
                },
                format!("aws cloudformation delete-stack --region {region} --stack-name {stack}"),
                format!("all else in the stack {name} goes too, such as its IAM roles"),
            );
        }
        self.by_offramp(resource)
            .unwrap_or_else(|| self.by_aws_cli(resource))
    }

    fn reason_to_offer_nothing(&self, node: &GraphNode) -> Option<String> {
        let resource = &node.resource;
        let judge = &self.plan.judge;
        if let Some(why) = others_claim(resource, &self.trusting) {
            return Some(why);
        }
        let stack = stack_of(resource, &node.verdict);
        let whole = match resource.kind {
            Kind::Instance => resource
                .tag(AUTO_SCALING_TAG)
                .map(|name| (AUTO_SCALING_TAG, name)),
            _ => stack.map(|name| (STACK_TAG, name)),
        };
        if let Some(why) =
            whole.and_then(|(key, name)| self.claim_on(|it| it.tag(key) == Some(name)))
        {
            return Some(why);
        }
        if let Some(vpc) = judge.namesakes_vpc.as_ref().filter(|_| stack.is_some()) {
            return Some(format!(
                "the stack would delete the cluster of the same name in {vpc}"
            ));
        }
        if let Some(Reclaim::Delete(name) | Reclaim::Retain(name)) = judge.reclaim(resource)
            && !was_made_for(resource, name)
        {
            return Some(format!(
                "it was not made for PersistentVolume {name}, which had it"
            ));
        }
        let is_network = resource.kind.is_network() || stack.is_some();
        if is_network && !self.tenants.is_empty() {
            return Some(format!(
                "other tenants of the VPC may need it: {}",
                text::capped_list(&self.tenants, 3)
            ));
        }
        let user = match resource.kind {
            Kind::ElasticIp if resource.is_managed => {
                return Some("an AWS service manages it".to_owned());
            }
            Kind::ElasticIp => resource.interfaces.first(),
            Kind::Volume => Some(&resource.instance).filter(|id| !id.is_empty()),
            _ => return None,
        };
        if let Some(user) = user {
            let stays = self
                .own
                .get(user.as_str())
                .is_none_or(|it| self.step(it).0 == Stage::NoCommand);
            return stays.then(|| format!("it is in use by {user}, which stays"));
        }
        let is_tied_here =
            judge.reclaim(resource).is_some() || judge.terms.links.contains(&resource.id);
        let vpc = judge.namesakes_vpc.as_ref().filter(|_| !is_tied_here)?;
        Some(format!(
            "it may belong to the cluster of the same name in {vpc}"
        ))
    }

    fn claim_on(&self, is_taken_along: impl Fn(&Resource) -> bool) -> Option<String> {
        let (resource, why) = self.claimed.iter().find(|(it, _)| is_taken_along(it))?;
        Some(format!(
            "{} has to stay or go first, because {why}",
            resource.reference()
        ))
    }

    fn by_offramp(&self, resource: &Resource) -> Option<Step> {
        if resource.kind == Kind::Volume {
            let scope = validate_without_vpc(self.plain.terms.scope.clone()).ok()?;
            let is_accepted = has_csi_marks(resource) && self.plain.proof(resource).is_owned();
            let command = format!(
                "kubectl offramp teardown {} --delete-volume",
                place_flags(&scope)
            );
            return is_accepted
                .then(|| (Stage::Volumes, command, self.caution(resource).to_owned()));
        }
        let (command, caution) = self.teardown.clone()?;
        // A teardown terminates all of the cluster's instances, or deletes nothing.
        if let Some(why) = self.claim_on(|it| it.kind == Kind::Instance) {
            return (resource.kind != Kind::Instance).then(|| no_command(why));
        }
        if self.opted.verdict(resource).is_owned() {
            return Some((Stage::Teardown, command, caution.to_owned()));
        }
        let is_trusted =
            resource.kind != Kind::Instance && self.trusting.verdict(resource).is_owned();
        let caution = "only tags say that these are the cluster's".to_owned();
        is_trusted.then(|| {
            (
                Stage::TrustingTeardown,
                command + " --trust-cluster-tags",
                caution,
            )
        })
    }

    fn by_aws_cli(&self, resource: &Resource) -> Step {
        let command = aws_cli::deleting(resource, &self.plain.terms.scope.region);
        let stage = match resource.kind == Kind::Instance || resource.eks_cluster().is_some() {
            true => Stage::SignsOfLife,
            false => Stage::Single(std::cmp::Reverse(resource.kind)),
        };
        let mut caution = self.caution(resource).to_owned();
        if aws_cli::goes_by_name(resource) {
            caution += &format!(
                "; it goes by name, so be sure to use account {}",
                self.plain.terms.scope.account_id
            );
        }
        (stage, command, caution)
    }

    fn caution(&self, resource: &Resource) -> &'static str {
        use Kind::*;
        match (resource.kind, self.plan.judge.reclaim(resource)) {
            (Volume, Some(Reclaim::Delete(_))) => {
                "the data is lost, as the reclaim policy Delete allows"
            }
            (Volume, Some(Reclaim::Retain(_))) => {
                "the reclaim policy was Retain, so somebody wants this data"
            }
            (Volume, None) => "the data is lost, and it may be retained or a namesake's",
            (Instance, _) => MAY_SERVE,
            (ElasticIp, _) => "the address cannot be had back, and may be a namesake's",
            (DhcpOptions, _) => "other VPCs may use them",
            (VpnGateway, _) => "other networks may depend on it, and it must be detached first",
            (EndpointService | TransitGatewayAttachment | PeeringConnection, _) => {
                "other networks may depend on it"
            }
            _ => "offramp cannot show that it is this cluster's alone",
        }
    }
}
