//! Everything that speaks to AWS.
//!
//! `Accounts` lives as long as the program, and opens a `Cloud` for each request. Every call goes through `Throttle`, which
//! retries it. A listing that fails does not fail the inventory: its kind is noted in `Inventory::unlisted`, and the
//! planner decides what can still be done. Only `delete` changes resources.

mod call;
mod connection;
mod delete;
mod eks;
mod list_balancers;
mod list_compute;
mod list_network;
mod list_targets;
mod regions;
mod registrations;

use std::collections::{BTreeSet, HashMap};
use std::{net::IpAddr, sync::Arc, time::Duration};

use aws_config::{BehaviorVersion, Region, SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_ec2::types::{Filter, Tag};
use call::all_pages;
pub(crate) use call::{CallError, Throttle, send};
use futures::future::join_all;
use ipnet::IpNet;
use offramp::Failure;
use parking_lot::Mutex;
pub(crate) use regions::configured_region;
pub(crate) use registrations::Registrations;
use strum::VariantArray;

use crate::inventory::{Inventory, Kind, Resource, Tags};
use crate::plan::tags::cluster_tags;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
/// The largest page that every paged EC2 or EKS listing accepts.
const PAGE: i32 = 100;
const LARGE_PAGE: i32 = 1000;

/// What requests share: the program's own credentials for each region, and the back-off of each account and region.
pub(crate) struct Accounts {
    poll_interval: Duration,
    own: tokio::sync::Mutex<HashMap<String, SdkConfig>>,
    throttles: Mutex<HashMap<(String, String), Arc<Throttle>>>,
}

impl Accounts {
    pub(crate) fn new(poll_interval: Duration) -> Self {
        Self {
            poll_interval,
            own: Default::default(),
            throttles: Mutex::default(),
        }
    }

    /// The SDK's usual chain, which looks for credentials only when a request needs them.
    pub(crate) async fn own_config(&self, region: &str) -> Result<SdkConfig, Failure> {
        let mut own = self.own.lock().await;
        if let Some(config) = own.get(region) {
            return Ok(config.clone());
        }
        let config = aws_config::defaults(BehaviorVersion::latest())
            .region(Region::new(region.to_owned()))
            .http_client(connection::http_client()?)
            // `Throttle` retries instead, so that all calls to one account back off together.
            .retry_config(RetryConfig::disabled())
            .timeout_config(
                TimeoutConfig::builder()
                    .operation_attempt_timeout(ATTEMPT_TIMEOUT)
                    .build(),
            )
            .load()
            .await;
        Ok(own.entry(region.to_owned()).or_insert(config).clone())
    }

    /// `account` is empty for calls to STS, which are made before the account is known.
    pub(crate) fn throttle(&self, account: &str, region: &str) -> Arc<Throttle> {
        self.throttles
            .lock()
            .entry((account.to_owned(), region.to_owned()))
            .or_insert_with(|| Arc::new(Throttle::new(self.poll_interval)))
            .clone()
    }

    /// The account that `config` leads to, and clients for one region of it.
    pub(crate) async fn open(
        &self,
        config: &SdkConfig,
        region: &str,
        extent: Extent,
    ) -> Result<(String, Cloud), Failure> {
        let sts = aws_sdk_sts::Client::new(config);
        let caller = send!(
            self.throttle("", region),
            "sts:GetCallerIdentity",
            sts.get_caller_identity()
        );
        let account = caller
            .map_err(CallError::into_identity_failure)?
            .account
            .unwrap_or_default();
        let cloud = Cloud {
            ec2: aws_sdk_ec2::Client::new(config),
            eks: aws_sdk_eks::Client::new(config),
            balancers: aws_sdk_elasticloadbalancingv2::Client::new(config),
            classic: aws_sdk_elasticloadbalancing::Client::new(config),
            throttle: self.throttle(&account, region),
            extent,
            protection: Mutex::default(),
            tags: Mutex::default(),
        };
        Ok((account, cloud))
    }
}

/// How much of a region the listings cover.
pub(crate) enum Extent {
    /// `names` are the cluster's, for what is outside any VPC and can be found by tag alone. With an empty `id`,
    /// only volumes are listed.
    Vpc { id: String, names: Vec<String> },
    /// For an audit. Its listings make no call for a single resource, so they do not show deletion protection.
    Region,
}

/// The AWS clients for one region of one account.
pub(crate) struct Cloud {
    ec2: aws_sdk_ec2::Client,
    eks: aws_sdk_eks::Client,
    balancers: aws_sdk_elasticloadbalancingv2::Client,
    classic: aws_sdk_elasticloadbalancing::Client,
    throttle: Arc<Throttle>,
    extent: Extent,
    /// Whether each load balancer has deletion protection, by ARN. Reading that takes a call for each, so listings
    /// reuse the answer. The check before a deletion reads it afresh.
    protection: Mutex<HashMap<String, bool>>,
    /// Likewise the tags of load balancers and target groups, of which a shared VPC may have hundreds.
    tags: Mutex<HashMap<String, Tags>>,
}

type Listed = Result<Vec<Resource>, CallError>;

impl Cloud {
    /// Without targets, which `add_targets` reads. The volumes of `volume_ids` are listed even if they have no tag.
    pub(crate) async fn inventory(&self, volume_ids: &BTreeSet<String>) -> Inventory {
        let mut inventory = Inventory::default();
        let kinds = match self.only_vpc() {
            Some("") => &[Kind::Volume],
            _ => Kind::VARIANTS,
        };
        let listings = kinds
            .iter()
            .map(async |&kind| (kind, self.list(kind, None).await));
        for (kind, listed) in join_all(listings).await {
            match listed {
                Ok(resources) => inventory.resources.extend(resources),
                Err(error) => {
                    inventory.unlisted.insert(kind, error.into());
                }
            }
        }
        if let Err(error) = self.add_volumes(&mut inventory, volume_ids).await {
            inventory.unlisted.insert(Kind::Volume, error.into());
        }
        // DHCP options block nothing and cost nothing. An IAM policy that does not cover them must not hold up a
        // teardown.
        inventory.unlisted.remove(&Kind::DhcpOptions);
        // An endpoint service matters only as something that holds a load balancer.
        if !inventory
            .resources
            .iter()
            .any(|resource| resource.kind == Kind::LoadBalancer)
        {
            inventory.unlisted.remove(&Kind::EndpointService);
        }
        inventory.sort_and_dedup();
        inventory
    }

    /// One resource as it is now, with its targets. None if it is gone, or has left the VPC for another.
    pub(crate) async fn reread(&self, kind: Kind, id: &str) -> Result<Option<Resource>, CallError> {
        let mut found = self.list(kind, Some(id)).await?.into_iter();
        let Some(mut resource) = found.find(|it| it.id == id && !it.is_gone()) else {
            return Ok(None);
        };
        let targets = self.targets(&resource).await?;
        resource.set_targets(targets);
        Ok(Some(resource))
    }

    /// Whether an interface has this security group now.
    pub(crate) async fn is_group_in_use(&self, id: &str) -> Result<bool, CallError> {
        let interfaces = self.list(Kind::NetworkInterface, None).await?;
        let mut groups = interfaces.iter().flat_map(|it| &it.groups);
        Ok(groups.any(|group| group == id))
    }

    /// Lists one kind. `id` narrows the listing for the kinds that support it, and the others ignore it. The VPC of
    /// each result is checked again here, so a server that ignores a filter cannot bring in another VPC's resources.
    async fn list(&self, kind: Kind, id: Option<&str>) -> Listed {
        let mut found = match kind {
            Kind::Vpc => self.vpcs().await,
            Kind::Subnet => self.subnets(id).await,
            Kind::SecurityGroup => self.security_groups(id).await,
            Kind::InternetGateway => self.internet_gateways().await,
            Kind::EgressOnlyGateway => self.egress_only_gateways().await,
            Kind::RouteTable => self.route_tables(id).await,
            Kind::NetworkAcl => self.network_acls(id).await,
            Kind::ElasticIp => self.addresses().await,
            Kind::TargetGroup => self.target_groups(id).await,
            Kind::NetworkInterface => self.interfaces(id).await,
            Kind::NatGateway => self.nat_gateways(id).await,
            Kind::Endpoint => self.endpoints(id).await,
            Kind::LoadBalancer => self.load_balancers(id).await,
            Kind::ClassicLoadBalancer => self.classic_load_balancers(id).await,
            Kind::EndpointService => self.endpoint_services().await,
            Kind::Instance => self.instances(id).await,
            Kind::TransitGatewayAttachment => self.transit_attachments().await,
            Kind::VpnGateway => self.vpn_gateways().await,
            Kind::PeeringConnection => self.peerings().await,
            Kind::Volume => self.volumes(id).await,
            Kind::DhcpOptions => self.dhcp_options().await,
        }?;
        let may_be_outside_vpcs = matches!(
            kind,
            Kind::ElasticIp
                | Kind::InternetGateway
                | Kind::EndpointService
                | Kind::TargetGroup
                | Kind::Volume
                | Kind::DhcpOptions
        );
        found.retain(|resource| match resource.vpc.as_str() {
            "" => may_be_outside_vpcs,
            vpc => self.covers(vpc),
        });
        Ok(found)
    }

    fn only_vpc(&self) -> Option<&str> {
        match &self.extent {
            Extent::Vpc { id, .. } => Some(id),
            Extent::Region => None,
        }
    }

    fn covers(&self, vpc: &str) -> bool {
        self.only_vpc().is_none_or(|only| only == vpc)
    }

    /// A cheap first cut, to save calls. Only the planner decides what a tag proves.
    pub(crate) fn mentions_cluster(&self, resource: &Resource) -> bool {
        let mut tags = cluster_tags(resource);
        match &self.extent {
            Extent::Vpc { names, .. } => tags.any(|tag| names.iter().any(|it| it == tag.cluster)),
            Extent::Region => tags.next().is_some(),
        }
    }

    /// None for a whole region. Listings differ in what they call this filter.
    fn vpc_filter(&self, name: &str) -> Option<Vec<Filter>> {
        Some(vec![filter(name, [self.only_vpc()?])])
    }

    /// The filters for the VPC and, if `id` is given, for that one resource. A filter is used in place of the request's
    /// id parameter, with which an id that is gone fails the whole call.
    fn in_vpc(&self, id_filter: &str, id: Option<&str>) -> Option<Vec<Filter>> {
        let mut filters = self.vpc_filter("vpc-id")?;
        filters.extend(id.map(|id| filter(id_filter, [id])));
        Some(filters)
    }
}

/// Matches each value literally: to EC2, `*` and `?` are wildcards.
fn filter(name: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> Filter {
    let literal = |value: &str| {
        value
            .replace('\\', r"\\")
            .replace('*', r"\*")
            .replace('?', r"\?")
    };
    Filter::builder()
        .name(name)
        .set_values(Some(
            values
                .into_iter()
                .map(|value| literal(value.as_ref()))
                .collect(),
        ))
        .build()
}

/// A resource with only the fields that every EC2 kind has.
fn base(kind: Kind, id: Option<&str>, vpc: Option<&str>, tags: &[Tag]) -> Resource {
    let tags: Tags = tags
        .iter()
        .map(|tag| (text(tag.key()), text(tag.value())))
        .collect();
    Resource {
        kind,
        id: text(id),
        vpc: text(vpc),
        tags,
        ..Resource::default()
    }
}

fn text(value: Option<&str>) -> String {
    value.unwrap_or_default().to_owned()
}

fn texts<'a>(values: impl IntoIterator<Item = Option<&'a str>>) -> Vec<String> {
    values.into_iter().flatten().map(str::to_owned).collect()
}

fn each<T>(items: &[T], field: impl Fn(&T) -> Option<&str>) -> Vec<String> {
    texts(items.iter().map(field))
}

/// Each value is a range in CIDR notation, or a single address.
fn ranges<'a>(values: impl IntoIterator<Item = Option<&'a str>>) -> Vec<IpNet> {
    let range = |text: &str| match text.parse::<IpAddr>() {
        Ok(address) => Some(IpNet::from(address)),
        Err(_) => text.parse().ok(),
    };
    values.into_iter().flatten().filter_map(range).collect()
}

fn state(value: Option<&impl AsRef<str>>) -> String {
    value
        .map(|state| state.as_ref().to_lowercase())
        .unwrap_or_default()
}
