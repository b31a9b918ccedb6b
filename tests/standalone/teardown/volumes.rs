//! Volumes that a person names by their ids.

use offramp_tests::aws::volumes::csi_tags;
use offramp_tests::aws::{ACCOUNT, Kind, tags};

use super::leaks::{assert_state, found};
use super::{Account, assert_judged, cleanup};

const PLACE: &str = "--cluster-name fleet_prod --region eu-west-1";

#[tokio::test]
async fn an_audits_command_deletes_the_volumes_that_it_names_once_it_has_yes() {
    let account = Account::new(60).await;
    let (network, ([first, second], by_hand)) = account.cluster("prod", |vpc| {
        (
            ["a", "b"].map(|name| vpc.csi_volume(name)),
            vpc.add(Kind::Volume, vpc.network.kubernetes_tags(), |_| {}),
        )
    });
    let done = account.delete(&network, "").await.exits(0);
    done.says("would still cost money")
        .says(&format!("--delete-volume {first},{second}"));

    let audit = account.audit().await;
    let leak = found(&audit, "fleet_prod", "");
    assert_state(leak, "DEAD", "no instance");
    let expected = format!(
        "kubectl offramp teardown {PLACE} --account {ACCOUNT} --delete-volume {first},{second}"
    );
    assert_eq!(cleanup(leak, &first)["command"], expected);
    assert_eq!(
        cleanup(leak, &by_hand)["command"],
        format!("aws ec2 delete-volume --region eu-west-1 --volume-id {by_hand}")
    );

    let preview = account
        .teardown(&format!("{PLACE} --delete-volume {}", first.to_uppercase()))
        .await
        .exits(0);
    preview
        .says("20 GiB")
        .says("the claim shop/data")
        .says("1 owned resource")
        .says("Nothing was changed");
    assert!(account.has(&first));
    account
        .follow(&expected.clone().into())
        .await
        .exits(0)
        .says("20 GiB")
        .says("2 resources deleted");
    assert_eq!(account.live().into_keys().collect::<Vec<_>>(), [by_hand]);
    account
        .follow(&expected.into())
        .await
        .exits(0)
        .says("0 resources deleted");
}

#[tokio::test]
async fn one_wrong_id_stops_the_whole_list() {
    let account = Account::new(61).await;
    let (_, (good, wrong)) = account.cluster("prod", |vpc| {
        let ours = csi_tags("fleet_prod", "a");
        let wrong = [
            (csi_tags("fleet_prod-2", "a"), "", "fleet_prod-2"),
            (
                format!("{ours} kubernetes.io/cluster/heir=shared"),
                "",
                "heir",
            ),
            (
                "ebs.csi.aws.com/cluster=true".to_owned(),
                "",
                "no tag of this cluster",
            ),
            (
                "kubernetes.io/cluster/fleet_prod=owned".to_owned(),
                "",
                "lacks the marks of the EBS CSI driver",
            ),
            (ours, "i-0e15e0000", "is attached to i-0e15e0000"),
        ];
        let wrong = wrong.map(|(marks, holder, why)| {
            (
                vpc.add(Kind::Volume, tags(&marks), |it| it.parent = holder.into()),
                why,
            )
        });
        (vpc.csi_volume("good"), wrong)
    });
    let delete = async |ids: &str| {
        account
            .teardown(&format!(
                "{PLACE} --trust-cluster-tags --yes --delete-volume {good},{ids}"
            ))
            .await
    };
    for (id, why) in wrong {
        delete(&id)
            .await
            .exits(1)
            .says(&format!("{id} may not go"))
            .says(why);
    }
    delete("vol-0badbad0")
        .await
        .exits(1)
        .says("has no vol-0badbad0 in eu-west-1");
    delete("vol-*").await.exits(2).says("is not a volume id");
    delete(&vec![good.as_str(); 1000].join(","))
        .await
        .exits(2)
        .says("at most 1000");
    account
        .teardown(&format!("--delete-volume {good} --yes"))
        .await
        .exits(2);
    assert!(account.touched().is_empty());
}

#[tokio::test]
async fn a_named_volume_waits_for_its_instance_and_stays_if_it_changes_hands() {
    let account = Account::new(62).await;
    let (network, (attached, retagged)) = account.cluster("prod", |vpc| {
        let attached = vpc.csi_volume("a");
        vpc.edit(&attached).parent = vpc.instance(vpc.network.karpenter_tags());
        (attached, vpc.csi_volume("b"))
    });
    account
        .delete(
            &network,
            &format!("--terminate-instances --delete-volume {attached}"),
        )
        .await
        .exits(0);
    assert!(!account.has(&attached));
    assert!(
        account
            .aws
            .state()
            .changes
            .iter()
            .all(|it| it.error != Some("VolumeInUse"))
    );

    // The preview lists it once, and the sweep once more. Only the check before the deletion sees the new tag.
    let id = retagged.clone();
    account
        .aws
        .state()
        .after_next("ec2:DescribeVolumes", move |state| {
            state.retag_after_listing.extend([id])
        });
    account
        .teardown(&format!("{PLACE} --yes --delete-volume {retagged}"))
        .await
        .exits(1)
        .says("newcomer");
    assert!(!account.touched().contains(&retagged));
}

#[tokio::test]
async fn no_command_is_given_for_what_a_running_namesake_may_own() {
    let account = Account::new(63).await;
    let (earlier, volume) = account.cluster("prod", |vpc| vpc.csi_volume("a"));
    let (current, in_use) = account.cluster("prod", |vpc| {
        let in_use = vpc.csi_volume("b");
        vpc.edit(&in_use).parent = vpc.instance(vpc.network.kubernetes_tags());
        in_use
    });
    let plan = account.plan(&earlier, "").await;
    assert_judged(&plan, &in_use, "FOREIGN", &current.vpc);
    let offer = cleanup(&plan, &volume);
    assert!(
        offer["command"] == "" && offer["caution"].to_string().contains(&current.vpc),
        "{offer}"
    );
    assert!(offramp_tests::api::items(&account.plan(&current, "").await["cleanups"]).is_empty());
    account
        .teardown(&format!("{PLACE} --delete-volume {volume}"))
        .await
        .says(&format!("a cluster of this name runs in {}", current.vpc));
}

#[tokio::test]
async fn a_namesake_with_no_instance_counts_and_pasted_ids_go_with_the_warning() {
    let account = Account::new(64).await;
    let (earlier, [a, b]) =
        account.cluster("prod", |vpc| ["a", "b"].map(|name| vpc.csi_volume(name)));
    account.cluster("prod", |vpc| vpc.service_interface("Amazon EKS fleet_prod"));
    assert_eq!(
        cleanup(&account.plan(&earlier, "").await, &a)["command"],
        ""
    );
    let pasted = format!("{PLACE} --yes --delete-volume aws://eu-west-1a/{a}, {b}");
    account
        .teardown(&pasted)
        .await
        .says("may still need it")
        .says("2 resources deleted");
}
