//! What the soak breaks. Each fault is taken back before `inject` returns.

use std::time::Duration;

use offramp_tests::api_link::{ApiLink, Trouble};
use offramp_tests::install::Offramp;
use offramp_tests::process::Signal;
use tokio::time::sleep;

use crate::support::*;

const OUTAGE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Killed(&'static str),
    Frozen(&'static str),
    LeaderKilled,
    /// The leader is stopped for longer than its Lease lasts. To the leader, that also looks like a jump of the clock.
    LeaderFrozen,
    ManagementApiRestarts,
    /// Between the orchestrators and the management API. Silence also leaves their caches stale.
    Management(Trouble),
    ManagementConnectionsDie,
    /// Between the programs with that name and the workload API.
    Workload(&'static str, Trouble),
    Pause,
    Release,
    OtherShard,
    StrippedFinalizer,
    /// The Cluster's surge mode, in the place of `when-blocked`.
    SurgeMode(&'static str),
    /// No replacement can be created, so surges are undone.
    FullQuota,
}

impl Fault {
    pub const ALL: [Self; 23] = [
        Self::Killed("drain"),
        Self::Killed("node-deletion"),
        Self::Frozen("drain"),
        Self::LeaderKilled,
        Self::LeaderFrozen,
        Self::ManagementApiRestarts,
        Self::Management(Trouble::Silent),
        Self::Management(Trouble::Refuse {
            one_in: 2,
            code: 500,
        }),
        Self::Management(Trouble::LoseReply { one_in: 2 }),
        Self::ManagementConnectionsDie,
        Self::Workload("", Trouble::Cut),
        Self::Workload("", Trouble::Silent),
        Self::Workload("offramp", Trouble::Cut),
        Self::Workload("offramp", Trouble::Latency(Duration::from_millis(700))),
        Self::Workload(
            "offramp",
            Trouble::Refuse {
                one_in: 3,
                code: 429,
            },
        ),
        Self::Workload("offramp", Trouble::LoseReply { one_in: 3 }),
        Self::Pause,
        Self::Release,
        Self::OtherShard,
        Self::StrippedFinalizer,
        Self::SurgeMode("always"),
        Self::SurgeMode("never"),
        Self::FullQuota,
    ];

    /// Whether this fault makes offramp leave the drains that are under way to Cluster API.
    pub fn hands_over_to_cluster_api(self) -> bool {
        matches!(self, Self::Release | Self::OtherShard)
    }
}

pub struct Target<'a> {
    pub scene: &'a Scene,
    pub offramp: Offramp,
    pub management_link: ApiLink,
    pub workload_link: ApiLink,
}

impl Target<'_> {
    /// `spare_name` is for a Machine, if the fault needs one of its own.
    pub async fn inject(&mut self, fault: Fault, spare_name: &str) {
        let leader = match self.offramp.metric("standby", "offramp_leader").await == 1.0 {
            true => "standby",
            false => "orchestrator",
        };
        match fault {
            Fault::Killed(program) => self.offramp.process(program).restart(),
            Fault::Frozen(program) => self.freeze(program, OUTAGE).await,
            Fault::LeaderKilled => self.offramp.process(leader).restart(),
            Fault::LeaderFrozen => self.freeze(leader, seconds(35)).await,
            Fault::ManagementApiRestarts => self.scene.lab.management.restart_api_server().await,
            Fault::Management(trouble) => {
                for_a_while(&self.management_link, "offramp", trouble).await
            }
            Fault::ManagementConnectionsDie => self.management_link.silence_open_connections(),
            Fault::Workload(program, trouble) => {
                for_a_while(&self.workload_link, program, trouble).await
            }
            Fault::Pause => {
                self.change_cluster(
                    json!({"spec": {"paused": true}}),
                    json!({"spec": {"paused": false}}),
                )
                .await;
                self.wake_cluster_api().await;
            }
            Fault::Release => {
                self.scene
                    .on_management("release --cluster prod")
                    .await
                    .exits(0);
                self.scene
                    .on_management("release --cluster prod --undo")
                    .await
                    .exits(0);
            }
            Fault::OtherShard => {
                self.change_cluster(labelled("shard", "b"), labelled("shard", "a"))
                    .await
            }
            Fault::SurgeMode(mode) => {
                let key = marks::surge::MODE;
                self.change_cluster(annotated(key, mode), annotated(key, "when-blocked"))
                    .await
            }
            Fault::FullQuota => {
                self.scene.quota(0).await;
                sleep(OUTAGE).await;
                self.scene.workload.delete("ResourceQuota", "pods").await;
            }
            Fault::StrippedFinalizer => self.strip_finalizer(spare_name).await,
        }
        // An orchestrator exits if it starts while the management API is away. Restart it, as a kubelet would.
        for replica in ["orchestrator", "standby"] {
            if self.offramp.process(replica).exit_status().is_some() {
                self.offramp.process(replica).restart();
            }
        }
    }

    async fn freeze(&mut self, replica: &str, duration: Duration) {
        self.offramp.process(replica).signal(Signal::STOP);
        sleep(duration).await;
        self.offramp.process(replica).signal(Signal::CONT);
    }

    async fn change_cluster(&self, change: Value, undo: Value) {
        self.scene
            .management
            .patch("Cluster", CLUSTER, change)
            .await;
        sleep(OUTAGE).await;
        self.scene.management.patch("Cluster", CLUSTER, undo).await;
    }

    /// Cluster API's Machine controller does not notice by itself that a Cluster is unpaused. Changing an annotation on
    /// each Machine makes it reconcile them.
    async fn wake_cluster_api(&self) {
        sleep(seconds(1)).await;
        let kube = &self.scene.management;
        let nudge = annotated("lab/nudge", &jiff::Timestamp::now().to_string());
        for machine in kube.list("Machine", "").await {
            let _ = kube
                .try_patch("Machine", name(&machine), nudge.clone())
                .await;
        }
    }

    /// Creates a Machine, deletes it, and strips its finalizer in mid-drain. A pod that never finishes keeps the drain
    /// going. The Node is cordoned first, so that it takes no pod of `web`.
    async fn strip_finalizer(&self, machine: &str) {
        let scene = self.scene;
        let node = scene.machine(machine).await;
        scene
            .workload
            .patch("Node", &node, json!({"spec": {"unschedulable": true}}))
            .await;
        scene
            .pod(
                machine,
                &node,
                labelled(capi::DRAIN_LABEL, "wait-completed"),
            )
            .await;
        scene.remove(machine).await;
        scene
            .record(machine, "has begun", |record| record.drain.is_some())
            .await;
        scene.keep_instance(machine, false).await;
        scene.finished(machine).await;
        scene
            .workload
            .annotate("Node", &node, sim::POWERED_OFF, "")
            .await;
    }
}

async fn for_a_while(link: &ApiLink, program: &str, trouble: Trouble) {
    link.trouble(program, trouble);
    sleep(OUTAGE).await;
    link.mend();
}
