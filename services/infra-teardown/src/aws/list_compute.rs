//! Listing instances, interfaces and volumes.

use std::collections::{BTreeSet, HashSet};

use aws_sdk_ec2::types::{Filter, Instance, NetworkInterface, VolumeAttachmentState};
use ipnet::IpNet;

use super::{
    CallError, Cloud, Extent, LARGE_PAGE, Listed, all_pages, base, each, filter, ranges, state,
    text, texts,
};
use crate::inventory::{EKS_INTERFACE, Interface, Inventory, Kind, Resource};
use crate::plan::tags::KUBERNETES_TAG;

const VALUES_PER_FILTER: usize = 200;
const VOLUMES_PER_PAGE: i32 = 500;

impl Cloud {
    pub(super) async fn instances(&self, id: Option<&str>) -> Listed {
        let found = self
            .describe_instances(self.in_vpc("instance-id", id))
            .await?;
        let instances = found.iter().map(|it| Resource {
            state: state(it.state().and_then(|state| state.name())),
            subnets: texts([it.subnet_id()]),
            groups: each(it.security_groups(), |group| group.group_id()),
            doomed_volumes: doomed_volumes(it),
            ..base(Kind::Instance, it.instance_id(), it.vpc_id(), it.tags())
        });
        Ok(instances.collect())
    }

    /// In any VPC: a terminated instance no longer has one.
    pub(crate) async fn instance(&self, id: &str) -> Result<Option<Instance>, CallError> {
        let found = self
            .describe_instances(Some(vec![filter("instance-id", [id])]))
            .await?;
        Ok(found
            .into_iter()
            .find(|instance| instance.instance_id() == Some(id)))
    }

    async fn describe_instances(
        &self,
        filters: Option<Vec<Filter>>,
    ) -> Result<Vec<Instance>, CallError> {
        let request = self
            .ec2
            .describe_instances()
            .set_filters(filters)
            .include_managed_resources(true)
            .max_results(LARGE_PAGE);
        let reservations = all_pages!(self, "ec2:DescribeInstances", request, reservations);
        Ok(reservations
            .into_iter()
            .flat_map(|reservation| reservation.instances.unwrap_or_default())
            .collect())
    }

    pub(super) async fn interfaces(&self, id: Option<&str>) -> Listed {
        let found = self
            .describe_interfaces(self.in_vpc("network-interface-id", id))
            .await?;
        let interfaces = found.iter().map(|it| Resource {
            state: state(it.status()),
            description: text(it.description()),
            instance: text(it.attachment().and_then(|to| to.instance_id())),
            subnets: texts([it.subnet_id()]),
            groups: each(it.groups(), |group| group.group_id()),
            addresses: private_addresses(it),
            is_managed: it.requester_managed() == Some(true)
                || it
                    .operator()
                    .is_some_and(|operator| operator.managed() == Some(true)),
            interface: Interface {
                type_: state(it.interface_type()),
                requester: text(it.requester_id()),
                account: text(it.owner_id()),
                outlives_instance: it.attachment().is_some_and(|to| {
                    to.instance_id().is_some() && to.delete_on_termination() == Some(false)
                }),
                is_public: it
                    .association()
                    .is_some_and(|association| association.public_ip().is_some()),
            },
            ..base(
                Kind::NetworkInterface,
                it.network_interface_id(),
                it.vpc_id(),
                it.tag_set(),
            )
        });
        Ok(interfaces.collect())
    }

    /// Those of `ids` that still exist, in any VPC.
    pub(super) async fn existing_interfaces(
        &self,
        ids: Vec<String>,
    ) -> Result<Vec<String>, CallError> {
        let mut existing = Vec::new();
        for batch in ids.chunks(VALUES_PER_FILTER) {
            let by_id = vec![filter("network-interface-id", batch)];
            let found = self.describe_interfaces(Some(by_id)).await?;
            existing.extend(found.into_iter().filter_map(|it| it.network_interface_id));
        }
        Ok(existing)
    }

    async fn describe_interfaces(
        &self,
        filters: Option<Vec<Filter>>,
    ) -> Result<Vec<NetworkInterface>, CallError> {
        // An account can hide the interfaces of AWS's own services, and those block a subnet like any other.
        let request = self
            .ec2
            .describe_network_interfaces()
            .set_filters(filters)
            .include_managed_resources(true)
            .max_results(LARGE_PAGE);
        Ok(all_pages!(
            self,
            "ec2:DescribeNetworkInterfaces",
            request,
            network_interfaces
        ))
    }

    pub(super) async fn volumes(&self, id: Option<&str>) -> Listed {
        let filter = id
            .map(|id| filter("volume-id", [id]))
            .or_else(|| self.tag_filter());
        self.describe_volumes(filter.map(|it| vec![it])).await
    }

    /// For what has the cluster's tag, whatever the value. None for a whole region.
    fn tag_filter(&self) -> Option<Filter> {
        let Extent::Vpc { names, .. } = &self.extent else {
            return None;
        };
        Some(filter(
            "tag-key",
            names.iter().map(|name| format!("{KUBERNETES_TAG}{name}")),
        ))
    }

    /// Adds the volumes of `ids`, and those that would go with the cluster's instances, unless the listing by tag has
    /// found them.
    pub(super) async fn add_volumes(
        &self,
        inventory: &mut Inventory,
        ids: &BTreeSet<String>,
    ) -> Result<(), CallError> {
        let known: HashSet<_> = inventory.of_kind(Kind::Volume).map(|it| &it.id).collect();
        let missing: Vec<String> = inventory
            .of_kind(Kind::Instance)
            .filter(|instance| self.mentions_cluster(instance))
            .flat_map(|instance| &instance.doomed_volumes)
            .chain(ids)
            .filter(|id| !known.contains(id))
            .cloned()
            .collect();
        for batch in missing.chunks(VALUES_PER_FILTER) {
            let by_id = vec![filter("volume-id", batch)];
            let volumes = self.describe_volumes(Some(by_id)).await?;
            inventory.resources.extend(volumes);
        }
        Ok(())
    }

    /// Another VPC in which an instance has the cluster's tag, or an EKS cluster has its name.
    pub(crate) async fn namesakes_vpc(&self, eks_name: &str) -> Result<Option<String>, CallError> {
        let found = self
            .describe_instances(self.tag_filter().map(|it| vec![it]))
            .await?;
        let description = filter("description", [format!("{EKS_INTERFACE}{eks_name}")]);
        let of_eks = self.describe_interfaces(Some(vec![description])).await?;
        let of_eks = of_eks
            .into_iter()
            .filter(|it| state(it.status()) != "available");
        let mut vpcs = found
            .into_iter()
            .map(|it| it.vpc_id)
            .chain(of_eks.map(|it| it.vpc_id))
            .flatten();
        Ok(vpcs.find(|vpc| !vpc.is_empty() && !self.covers(vpc)))
    }

    async fn describe_volumes(&self, filters: Option<Vec<Filter>>) -> Listed {
        let request = self
            .ec2
            .describe_volumes()
            .set_filters(filters)
            .include_managed_resources(true)
            .max_results(VOLUMES_PER_PAGE);
        let found = all_pages!(self, "ec2:DescribeVolumes", request, volumes);
        let volumes = found.iter().map(|it| {
            use VolumeAttachmentState::{Detached, Detaching};
            let mut attachments = it.attachments().iter();
            let attachment =
                attachments.find(|to| !matches!(to.state(), Some(Detaching | Detached)));
            // An AWS service, such as Fargate, can have a volume too.
            let holder = attachment.and_then(|to| to.instance_id().or(to.associated_resource()));
            Resource {
                state: state(it.state()),
                label: format!("{} GiB", it.size().unwrap_or(0)),
                instance: text(holder),
                ..base(Kind::Volume, it.volume_id(), None, it.tags())
            }
        });
        Ok(volumes.collect())
    }
}

fn private_addresses(interface: &NetworkInterface) -> Vec<IpNet> {
    let mut all = vec![interface.private_ip_address()];
    let (ipv4, ipv6) = (interface.private_ip_addresses(), interface.ipv6_addresses());
    all.extend(ipv4.iter().map(|it| it.private_ip_address()));
    all.extend(ipv6.iter().map(|it| it.ipv6_address()));
    all.extend(interface.ipv4_prefixes().iter().map(|it| it.ipv4_prefix()));
    all.extend(interface.ipv6_prefixes().iter().map(|it| it.ipv6_prefix()));
    ranges(all)
}

fn doomed_volumes(instance: &Instance) -> Vec<String> {
    let volumes = instance
        .block_device_mappings()
        .iter()
        .filter_map(|device| device.ebs());
    let doomed = volumes.filter(|volume| volume.delete_on_termination() == Some(true));
    texts(doomed.map(|volume| volume.volume_id()))
}
