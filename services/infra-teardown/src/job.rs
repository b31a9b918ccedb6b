//! One request's VPC: listing it, planning it, and putting the plan into an answer.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use offramp::infra_teardown::v1::{self as api, Link, Scope};
use offramp::{Blocker, ErrorReason, Failure, ObjectRef};
use offramp_kinds::{capa::IdentityRef, patience, time};

use crate::aws::Cloud;
use crate::inventory::{Inventory, Kind, Resource};
use crate::plan::{self, GraphNode, Network, Plan, Terms, cleanups, names};
use crate::standstill::Standstills;

pub(crate) struct Job {
    pub cloud: Cloud,
    pub terms: Terms,
    /// The request or the Cluster's record named the account, or the VPC has been seen in it. Only then does a missing
    /// VPC count as deleted.
    pub account_confirmed: bool,
    /// How long one listing may spend on reading targets.
    pub patience: Duration,
    pub identity: Option<IdentityRef>,
    pub provider_annotations: BTreeMap<String, String>,
    pub standstills: Standstills,
}

impl Job {
    /// After a first plan. That has found the VPC, or has shown that it is gone. So from now on a missing VPC has been
    /// deleted, and is no sign of wrong credentials or a wrong region. The link says so to the calls that follow.
    pub(crate) fn confirm_place(&mut self) {
        self.account_confirmed = true;
        if self.terms.network == Network::Delete && !self.terms.is_only_for_volumes() {
            self.terms.links.insert(place_link(&self.terms.scope));
        }
    }

    /// Lists the VPC and plans it. Also returns the standstill: for how long nothing owned has changed.
    pub(crate) async fn plan(&self) -> Result<(Plan, Duration), Failure> {
        let inventory = self.list().await?;
        let mut plan = plan::plan(&inventory, &self.terms);
        let standstill = self.standstills.observe(&self.terms.scope, &plan);
        if self.standstills.is_long_enough_for_aws(standstill) {
            let terms = Terms {
                has_waited_for_aws: true,
                ..self.terms.clone()
            };
            plan = plan::plan(&inventory, &terms);
        }
        self.check_named_volumes(&plan)?;
        if !plan.may_be_alive {
            // What is owned is about to go, by this call or by the provider, unless the provider has finished.
            let may_stay =
                |node: &GraphNode| node.verdict.is_kept() || self.terms.network == Network::Keep;
            plan.cleanups = cleanups::find(&plan, &inventory, |node| {
                node.resource.costs_money() && may_stay(node)
            });
        }
        Ok((plan, standstill))
    }

    async fn list(&self) -> Result<Inventory, Failure> {
        let mut inventory = self.cloud.inventory(&self.terms.volume_ids()).await;
        if let Some(failure) = inventory.unlisted.remove(&Kind::Vpc) {
            return Err(failure);
        }
        if !self.terms.is_only_for_volumes() {
            self.check_target(&inventory)?;
            self.check_region(&inventory).await?;
        }
        self.look_for_namesake(&mut inventory).await;
        let is_wanted = |resource: &Resource| self.cloud.mentions_cluster(resource);
        self.cloud
            .add_targets(&mut inventory, is_wanted, self.patience)
            .await;

        let eks_name = self.terms.scope.kubernetes_name.as_str();
        let provider = self.terms.provider.as_ref();
        let mut interfaces = inventory.resources.iter();
        if provider.is_some_and(|provider| provider.is_deleting)
            && interfaces.any(|it| it.eks_cluster() == Some(eks_name))
        {
            let obstacles = self.cloud.eks_obstacles(eks_name).await;
            inventory.eks_obstacles = Some(obstacles.map_err(Failure::from));
        }
        Ok(inventory)
    }

    /// A volume or an address that nothing in this VPC uses may be that of another cluster of the same name. And
    /// a stack knows its EKS cluster only by name.
    async fn look_for_namesake(&self, inventory: &mut Inventory) {
        let in_vpc: HashSet<&String> = inventory.in_vpc().map(|it| &it.id).collect();
        let may_touch_namesake = |it: &Resource| {
            let mut users = it.interfaces.iter().chain([&it.instance]);
            let is_unused = matches!(it.kind, Kind::Volume | Kind::ElasticIp)
                && !users.any(|id| in_vpc.contains(id));
            is_unused || it.tag(plan::tags::STACK_TAG).is_some()
        };
        if !inventory
            .resources
            .iter()
            .any(|it| may_touch_namesake(it) && self.cloud.mentions_cluster(it))
        {
            return;
        }
        match self
            .cloud
            .namesakes_vpc(&self.terms.scope.kubernetes_name)
            .await
        {
            Ok(vpc) => inventory.namesakes_vpc = vpc,
            Err(error) => drop(inventory.unlisted.insert(Kind::Instance, error.into())),
        }
    }

    /// One wrong id casts doubt on the whole list.
    fn check_named_volumes(&self, plan: &Plan) -> Result<(), Failure> {
        let is_refused = |node: &&GraphNode| {
            self.terms.named_volumes.contains(&node.resource.id) && !node.verdict.is_owned()
        };
        let refused: Vec<_> = plan.nodes.iter().filter(is_refused).collect();
        let Some((first, others)) = refused.split_first() else {
            return Ok(());
        };
        let mut message = format!("{} may not go", first.resource.id);
        if !others.is_empty() {
            let ids: Vec<_> = others.iter().map(|node| &node.resource.id).collect();
            message += &format!(" (nor may {})", offramp::text::capped_list(&ids, 10));
        }
        let whose = if first.verdict.is_foreign() {
            "it is not this cluster's, by its tags: "
        } else {
            ""
        };
        let message = format!("{message}: {whose}{}", first.verdict.evidence);
        Err(Failure::new(ErrorReason::TargetMismatch, message)
            .with_remedy("The teardown has stopped. Check the ids and the cluster's names, or leave those volumes out."))
    }

    /// Fails if the listing suggests that the request has the wrong account, region or cluster names.
    fn check_target(&self, inventory: &Inventory) -> Result<(), Failure> {
        let scope = &self.terms.scope;
        let Scope {
            vpc_id,
            account_id,
            region,
            ..
        } = scope;
        // Credentials for the wrong account or region also find no VPC, which must not pass for success.
        if !self.account_confirmed && inventory.vpc().is_none() {
            return Err(Failure::new(
                ErrorReason::VpcNotFound,
                format!("{vpc_id} does not exist in account {account_id}, region {region}"),
            )
            .with_remedy(
                "Check the credentials and the region. If both are right, name the account to clear what the VPC left.",
            ));
        }
        let names_were_typed = self.terms.network == Network::Delete;
        if names_were_typed && let Some((cluster, eks)) = names::pair_meant(inventory, scope) {
            return Err(Failure::new(
                ErrorReason::TargetMismatch,
                format!(
                    "the tags in {vpc_id} name the Cluster {cluster:?} with the EKS cluster {eks:?}, \
                     not {:?} with {:?}",
                    scope.cluster_name, scope.kubernetes_name
                ),
            )
            .with_remedy("Nothing was changed. Give both names as the tags have them."));
        }
        Ok(())
    }

    /// A typed region that is wrong looks the same as a VPC that is gone. So unless something ties the VPC to this
    /// region, every other region must be seen not to have it.
    async fn check_region(&self, inventory: &Inventory) -> Result<(), Failure> {
        let Terms { scope, links, .. } = &self.terms;
        let Scope { vpc_id, region, .. } = scope;
        let is_tied_to_vpc = |it: &Resource| it.vpc == *vpc_id || links.contains(&it.id);
        if self.terms.network != Network::Delete
            || links.contains(&place_link(scope))
            || inventory.resources.iter().any(is_tied_to_vpc)
        {
            return Ok(());
        }
        let others = self.cloud.look_elsewhere(vpc_id, region).await?;
        if let Some((other, _)) = others.iter().find(|(_, has)| matches!(has, Ok(true))) {
            let message = format!("{vpc_id} is in {other}, not in {region}");
            return Err(Failure::new(ErrorReason::TargetMismatch, message)
                .with_remedy(format!("Nothing was changed. Give {other} as the region.")));
        }
        let unread = others
            .into_iter()
            .find_map(|(name, has)| Some((name, has.err()?)));
        let Some((other, error)) = unread else {
            return Ok(());
        };
        let failure = Failure::from(error);
        let message = format!("{vpc_id} is not in {region}, but may be in {other}: {failure}");
        Err(Failure::new(failure.reason, message).with_remedy(format!(
            "Nothing was changed. If {region} is the right region, the VPC is gone. {}",
            failure.remedy
        )))
    }

    /// The plan as the API returns it. `failures` are the deletions that AWS refused, which join the plan's blockers.
    /// A blocker needs a person once the `standstill` has outlasted its time.
    pub(crate) fn describe(
        &self,
        plan: &Plan,
        failures: Vec<Blocker>,
        standstill: Duration,
    ) -> api::Plan {
        let scope = &self.terms.scope;
        let now = Timestamp::now();
        let blockers = failures.into_iter().chain(plan.blockers.iter().cloned());
        let blockers = blockers.map(|it| patience::apply(it, time::earlier(now, standstill), now));
        let (blockers, blocker_count) = offramp::rank_blockers(blockers.collect());
        let link = |id: &String| Link {
            resource_id: id.clone(),
            vpc_id: scope.vpc_id.clone(),
        };
        let is_own_name =
            |name: &String| *name == scope.cluster_name || *name == scope.kubernetes_name;
        api::Plan {
            scope: Some(scope.clone()),
            identity: self
                .identity
                .as_ref()
                .map(|identity| ObjectRef::named(&identity.kind, &identity.name)),
            resources: plan.nodes.iter().map(|node| plan.describe(node)).collect(),
            links: self.terms.links.union(&plan.links).map(link).collect(),
            tenants: plan.tenants.clone(),
            complete: plan.is_complete,
            provider_annotations: self.provider_annotations.clone(),
            provider_is_past_machines: plan.provider_is_past_machines,
            names_unseen: plan.has_vpc()
                && plan.is_complete
                && !plan.names_in_vpc.iter().any(is_own_name),
            names_in_vpc: plan.names_in_vpc.clone(),
            cleanups: plan.cleanups.clone(),
            blockers,
            blocker_count,
        }
    }
}

fn place_link(scope: &Scope) -> String {
    format!("{}/{}", scope.account_id, scope.region)
}
