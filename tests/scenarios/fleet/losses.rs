//! Whatever a removal loses is on its record, and `why` shows it.

use super::*;

#[tokio::test]
async fn a_bare_pod_that_arrives_in_mid_drain_is_listed_as_lost() {
    let scene = Scene::managed("late-loss").await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    let pod = json!({"spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}});
    scene.workload.create("Pod", "debug", pod).await;
    scene.workload.gone("Pod", "debug").await;
    unblock(&scene).await;
    scene.finished("old").await;

    let story = scene.on_management("why machine/old").await.exits(0);
    story.says("Lost:    Pod late-loss/debug, which nothing recreates");
}

#[tokio::test]
async fn pods_that_go_with_the_instance_are_lost_and_not_freed() {
    let timeout = json!({"spec": {"deletion": {"nodeDrainTimeoutSeconds": 3}}});
    let exclusion = annotated(capi::EXCLUDE_DRAIN, "true");
    let case = async |(name, from_the_start, in_mid_drain): (&str, Value, Option<Value>)| {
        let scene = Scene::managed(name).await;
        let _offramp = scene.offramp().await;
        let node = blocked_machine(&scene, from_the_start).await;
        let pod = crate::support::name(&scene.pods("held").await[0]).to_owned();
        scene.remove("old").await;
        if let Some(change) = in_mid_drain {
            // The pods of a dead Node are freed, so this one's must be told from those that were evicted.
            scene.blocked_by("old", "BudgetNeverAllows").await;
            silence(&scene, &node, 60).await;
            scene.management.patch("Machine", "old", change).await;
        }

        let record = scene.finished("old").await;
        assert!(record.freed.is_empty(), "{name}: {:?}", record.freed);
        let story = scene.on_management("why machine/old").await.exits(0);
        story.says(&format!(
            "Lost:    Pod {name}/{pod}, which went with the instance"
        ));
    };
    let cases = [
        ("lost-excluded", exclusion.clone(), None),
        ("lost-midway", json!({}), Some(exclusion)),
        ("lost-timeout", timeout, None),
    ];
    futures::future::join_all(cases.map(case)).await;
}
