//! The EBS volumes of a cluster's PersistentVolumes. AWS does not know a volume's reclaim policy, so a teardown has to
//! learn it while the cluster's API still answers.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::{ApiResource, NotUsed, Object};
use kube::core::ObjectMeta;
use kube::{Api, ResourceExt};
use offramp::Failure;
use offramp::drain::v1::{EbsVolume, ListVolumesRequest, ListVolumesResponse};
use offramp_clusters::{WorkloadClusters, request};
use offramp_kinds::api::list_in_pages;
use offramp_kinds::capa::is_ec2_id;
use serde::Deserialize;

/// The EBS CSI driver, and that of EKS Auto Mode.
const DRIVERS: [&str; 2] = ["ebs.csi.aws.com", "ebs.csi.eks.amazonaws.com"];

/// A whole PersistentVolume takes kilobytes, and a cluster may have tens of thousands.
type Listed = Object<Spec, NotUsed>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    persistent_volume_reclaim_policy: String,
    csi: Source,
    aws_elastic_block_store: Source,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Source {
    driver: String,
    #[serde(rename = "volumeHandle", alias = "volumeID")]
    id: String,
}

pub(crate) async fn list(
    workloads: &WorkloadClusters,
    asked: ListVolumesRequest,
) -> Result<ListVolumesResponse, Failure> {
    let target = workloads.resolve(asked.cluster.as_ref()).await?;
    let kind = ApiResource::erase::<PersistentVolume>(&());
    let api = &Api::<Listed>::all_with(target.workload.client.clone(), &kind);
    let read_page =
        |params| async move { request("listing PersistentVolumes", api.list(&params)).await };
    let keep = |mut it: Listed| {
        it.metadata = ObjectMeta {
            name: it.metadata.name,
            ..ObjectMeta::default()
        };
        Some(it)
    };
    let volumes = ebs_volumes(list_in_pages(read_page, keep).await?);
    Ok(ListVolumesResponse { volumes })
}

fn ebs_volumes(listed: Vec<Listed>) -> Vec<EbsVolume> {
    let mut by_id = BTreeMap::<String, EbsVolume>::new();
    for it in listed {
        let source = match DRIVERS.contains(&it.spec.csi.driver.as_str()) {
            true => &it.spec.csi,
            false => &it.spec.aws_elastic_block_store,
        };
        // Kubernetes' own plugin wrote `aws://ZONE/ID`. Anybody can write a handle, and EC2 fails a whole listing for a
        // value that it does not like.
        let Some(id) = source
            .id
            .rsplit('/')
            .next()
            .filter(|id| is_ec2_id("vol-", id))
        else {
            continue;
        };
        // A second PersistentVolume that retains the volume is how people adopt one under a new name.
        if by_id
            .get(id)
            .is_none_or(|known| known.is_deleted_on_reclaim)
        {
            let volume = EbsVolume {
                volume_id: id.to_owned(),
                persistent_volume: it.name_any(),
                is_deleted_on_reclaim: it.spec.persistent_volume_reclaim_policy == "Delete",
            };
            by_id.insert(id.to_owned(), volume);
        }
    }
    by_id.into_values().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn only_ebs_volumes_are_listed_and_whoever_retains_one_wins() {
        let csi = |driver: &str, id: &str| json!({"csi": {"driver": driver, "volumeHandle": id}});
        let listed = [
            ("a", "Delete", csi("ebs.csi.aws.com", "vol-00000001")),
            ("b", "Delete", csi("ebs.csi.aws.com", "vol-00000002")),
            ("c", "Retain", csi("ebs.csi.aws.com", "vol-00000002")),
            ("d", "Delete", csi("ebs.csi.aws.com", "vol-00000002")),
            (
                "e",
                "Recycle",
                csi("ebs.csi.eks.amazonaws.com", "vol-00000003"),
            ),
            (
                "f",
                "Delete",
                json!({"awsElasticBlockStore": {"volumeID": "aws://eu-west-1a/vol-00000004"}}),
            ),
            ("g", "Delete", csi("other.example", "vol-00000005")),
            ("h", "Delete", csi("ebs.csi.aws.com", "vol-*")),
            ("i", "Delete", json!({"nfs": {}})),
        ];
        let listed = listed.map(|(name, policy, mut spec): (_, _, Value)| {
            spec["persistentVolumeReclaimPolicy"] = policy.into();
            from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
        });
        let found = ebs_volumes(listed.into());
        let found = found.iter().map(|it| {
            (
                &*it.volume_id,
                &*it.persistent_volume,
                it.is_deleted_on_reclaim,
            )
        });
        assert_eq!(
            found.collect::<Vec<_>>(),
            [
                ("vol-00000001", "a", true),
                ("vol-00000002", "c", false),
                ("vol-00000003", "e", false),
                ("vol-00000004", "f", true)
            ]
        );
    }
}
