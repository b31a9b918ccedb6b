//! Listing load balancers and target groups. These APIs have no filters, and give tags only on request.

use std::collections::HashMap;

use super::{CallError, Cloud, Listed, all_pages, each, send, text};
use crate::inventory::{Kind, Resource, Tags};

const PAGE: i32 = 400;
const TAG_BATCH: usize = 20;
pub(super) const PROTECTION: &str = "deletion_protection.enabled";

/// Follows a listing to its last page. Asked for by id, a resource that is gone is an empty list.
macro_rules! all_markers {
    ($cloud:ident, $action:literal, $request:expr, $id:ident, $items:ident) => {{
        let request = $request.set_page_size($id.is_none().then_some(PAGE));
        match all_pages!($cloud, $action, request, $items, set_marker, next_marker) {
            Err(error) if $id.is_some() && error.is_not_found() => Vec::new(),
            listed => listed?,
        }
    }};
}

fn only(id: Option<&str>) -> Option<Vec<String>> {
    id.map(|id| vec![id.to_owned()])
}

impl Cloud {
    pub(super) async fn load_balancers(&self, id: Option<&str>) -> Listed {
        let request = self
            .balancers
            .describe_load_balancers()
            .set_load_balancer_arns(only(id));
        let found = all_markers!(
            self,
            "elasticloadbalancing:DescribeLoadBalancers",
            request,
            id,
            load_balancers
        );
        let balancers = found.iter().map(|it| Resource {
            kind: Kind::LoadBalancer,
            id: text(it.load_balancer_arn()),
            vpc: text(it.vpc_id()),
            subnets: each(it.availability_zones(), |zone| zone.subnet_id()),
            groups: it.security_groups().to_vec(),
            has_unread_targets: true,
            ..Resource::default()
        });
        let mut balancers = self.with_tags(balancers.collect(), id.is_some()).await?;
        // An audit of a whole region does not read deletion protection, which takes a call for each load balancer.
        if self.only_vpc().is_none() {
            return Ok(balancers);
        }
        let reads = balancers
            .iter_mut()
            .filter(|balancer| self.mentions_cluster(balancer))
            .map(|balancer| self.read_protection(balancer, id.is_some()));
        futures::future::try_join_all(reads).await?;
        Ok(balancers)
    }

    async fn read_protection(
        &self,
        balancer: &mut Resource,
        afresh: bool,
    ) -> Result<(), CallError> {
        const ACTION: &str = "elasticloadbalancing:DescribeLoadBalancerAttributes";
        let known = self
            .protection
            .lock()
            .get(&balancer.id)
            .copied()
            .filter(|_| !afresh);
        let request = self
            .balancers
            .describe_load_balancer_attributes()
            .load_balancer_arn(&balancer.id);
        balancer.is_protected = match known {
            Some(known) => known,
            None => match send!(self.throttle, ACTION, request) {
                Err(error) if error.is_not_found() => false,
                found => found?.attributes().iter().any(|it| {
                    it.key() == Some(PROTECTION)
                        && it.value().is_some_and(|on| on.eq_ignore_ascii_case("true"))
                }),
            },
        };
        self.protection
            .lock()
            .insert(balancer.id.clone(), balancer.is_protected);
        Ok(())
    }

    pub(super) async fn target_groups(&self, id: Option<&str>) -> Listed {
        let request = self
            .balancers
            .describe_target_groups()
            .set_target_group_arns(only(id));
        let found = all_markers!(
            self,
            "elasticloadbalancing:DescribeTargetGroups",
            request,
            id,
            target_groups
        );
        let groups = found.iter().map(|it| Resource {
            kind: Kind::TargetGroup,
            id: text(it.target_group_arn()),
            vpc: text(it.vpc_id()),
            load_balancers: it.load_balancer_arns().to_vec(),
            has_unread_targets: true,
            ..Resource::default()
        });
        // A group of Lambda functions is in no VPC. Only its targets matter, and not its tags.
        let (of_functions, in_vpcs): (Vec<_>, _) = groups.partition(|it| it.vpc.is_empty());
        Ok([self.with_tags(in_vpcs, id.is_some()).await?, of_functions].concat())
    }

    /// The ARNs of the target groups that a load balancer uses.
    pub(super) async fn target_groups_of(&self, balancer: &str) -> Result<Vec<String>, CallError> {
        let request = self.balancers.describe_target_groups();
        let id = Some(balancer);
        let found = all_markers!(
            self,
            "elasticloadbalancing:DescribeTargetGroups",
            request.load_balancer_arn(balancer),
            id,
            target_groups
        );
        Ok(each(&found, |it| it.target_group_arn()))
    }

    pub(super) async fn classic_load_balancers(&self, id: Option<&str>) -> Listed {
        let request = self
            .classic
            .describe_load_balancers()
            .set_load_balancer_names(only(id));
        let found = all_markers!(
            self,
            "elasticloadbalancing:DescribeLoadBalancers",
            request,
            id,
            load_balancer_descriptions
        );
        let balancers = found.iter().map(|it| Resource {
            kind: Kind::ClassicLoadBalancer,
            id: text(it.load_balancer_name()),
            vpc: text(it.vpc_id()),
            subnets: it.subnets().to_vec(),
            groups: it.security_groups().to_vec(),
            has_unread_targets: true,
            ..Resource::default()
        });
        self.with_tags(balancers.collect(), id.is_some()).await
    }

    /// Reads the resources' tags. Drops those that are in another VPC, and those that have gone since they were listed.
    async fn with_tags(&self, mut resources: Vec<Resource>, afresh: bool) -> Listed {
        resources.retain(|resource| self.covers(&resource.vpc));
        let mut tags = HashMap::new();
        let mut unread = Vec::new();
        for resource in &resources {
            match self.tags.lock().get(&resource.id).filter(|_| !afresh) {
                Some(known) => drop(tags.insert(resource.id.clone(), known.clone())),
                None => unread.push(resource),
            }
        }
        let mut batches: Vec<&[&Resource]> = unread.chunks(TAG_BATCH).collect();
        while let Some(batch) = batches.pop() {
            match self.read_tags(batch).await {
                // One resource that has just gone fails its whole batch. Halve the batch until that one is alone.
                Err(error) if error.is_not_found() => {
                    if batch.len() > 1 {
                        batches.extend(batch.chunks(batch.len().div_ceil(2)));
                    }
                }
                found => {
                    let found = found?;
                    self.tags.lock().extend(found.clone());
                    tags.extend(found);
                }
            }
        }
        Ok(resources
            .into_iter()
            .filter_map(|resource| {
                Some(Resource {
                    tags: tags.remove(&resource.id)?,
                    ..resource
                })
            })
            .collect())
    }

    async fn read_tags(&self, batch: &[&Resource]) -> Result<HashMap<String, Tags>, CallError> {
        const ACTION: &str = "elasticloadbalancing:DescribeTags";
        let ids: Vec<String> = batch.iter().map(|resource| resource.id.clone()).collect();
        let mut tags: HashMap<String, Tags> =
            ids.iter().map(|id| (id.clone(), Tags::new())).collect();
        if batch.iter().any(|it| it.kind == Kind::ClassicLoadBalancer) {
            let request = self
                .classic
                .describe_tags()
                .set_load_balancer_names(Some(ids));
            for it in send!(self.throttle, ACTION, request)?.tag_descriptions() {
                let pairs = it
                    .tags()
                    .iter()
                    .map(|tag| (tag.key().to_owned(), text(tag.value())));
                tags.insert(text(it.load_balancer_name()), pairs.collect());
            }
        } else {
            let request = self.balancers.describe_tags().set_resource_arns(Some(ids));
            for it in send!(self.throttle, ACTION, request)?.tag_descriptions() {
                let pairs = it
                    .tags()
                    .iter()
                    .map(|tag| (text(tag.key()), text(tag.value())));
                tags.insert(text(it.resource_arn()), pairs.collect());
            }
        }
        Ok(tags)
    }
}
