//! A CSI attacher. The real attach-detach controller creates and deletes the VolumeAttachments.

use std::{collections::HashSet, time::Duration};

use futures::StreamExt;
use serde_json::{Value, json};

use super::{DETACH_MS, FINALIZER, HOLD, delay, is_marked, text};
use crate::api::{Kube, is_deleting, name};

pub(super) async fn run(kube: Kube) {
    let mut handled = HashSet::new();
    let mut attachments = std::pin::pin!(kube.watch("VolumeAttachment"));
    while let Some((attachment, exists)) = attachments.next().await {
        if !exists {
            continue;
        }
        // The watch reports every change, but an attachment is attached once and detached once.
        let uid = text(&attachment, "/metadata/uid").to_owned();
        let is_new = handled.insert((uid, is_deleting(&attachment)));
        if is_new {
            let kube = kube.clone();
            tokio::spawn(async move {
                if is_deleting(&attachment) {
                    detach(&kube, &attachment).await
                } else {
                    attach(&kube, &attachment).await
                }
            });
        }
    }
}

async fn attach(kube: &Kube, attachment: &Value) -> kube::Result<()> {
    kube.try_patch(
        "VolumeAttachment",
        name(attachment),
        json!({"metadata": {"finalizers": [FINALIZER]}}),
    )
    .await?;
    kube.try_patch_status(
        "VolumeAttachment",
        name(attachment),
        json!({"status": {"attached": true}}),
    )
    .await
}

/// Removes the attachment's finalizer once its volume is not marked `HOLD`. Gives up after about 15 minutes.
async fn detach(kube: &Kube, attachment: &Value) -> kube::Result<()> {
    let volumes = kube.api("PersistentVolume");
    for _ in 0..3000 {
        let volume = json!(
            volumes
                .get_opt(text(attachment, "/spec/source/persistentVolumeName"))
                .await?
        );
        if !is_marked(&volume, HOLD) {
            tokio::time::sleep(delay(&volume, DETACH_MS, 0)).await;
            return kube
                .try_patch(
                    "VolumeAttachment",
                    name(attachment),
                    json!({"metadata": {"finalizers": null}}),
                )
                .await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    Ok(())
}
