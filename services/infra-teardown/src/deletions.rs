//! The deletions of one call: those that are under way, those that failed, and those that are done.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::aws::CallError;
use crate::inventory::Resource;

/// Those of a task's resources that it deleted.
type Outcome = Result<Vec<ObjectRef>, CallError>;

pub(crate) struct Deletions {
    retry_after: Duration,
    tasks: JoinSet<Outcome>,
    /// The resources that each task was given. They are kept here, because a task that panics returns nothing.
    given: HashMap<Id, Vec<Resource>>,
    /// The ids whose deletion is under way, or was accepted by AWS. A listing may go on showing them for a while, and
    /// they must not be deleted twice.
    started: HashSet<String>,
    /// By id: why the deletion failed, and when to try again. Without a time, it is not tried again in this call.
    failures: BTreeMap<String, (Blocker, Option<Instant>)>,
    pub deleted: Vec<ObjectRef>,
}

impl Deletions {
    pub(crate) fn new(retry_after: Duration) -> Self {
        Self {
            retry_after,
            tasks: JoinSet::new(),
            given: HashMap::new(),
            started: HashSet::new(),
            failures: BTreeMap::new(),
            deleted: Vec::new(),
        }
    }

    pub(crate) fn under_way(&self) -> usize {
        self.tasks.len()
    }

    pub(crate) fn is_due(&self, id: &str) -> bool {
        let failure = self.failures.get(id);
        !self.started.contains(id)
            && failure.is_none_or(|(_, retry)| retry.is_some_and(|at| at <= Instant::now()))
    }

    pub(crate) fn is_given_up(&self, id: &str) -> bool {
        matches!(self.failures.get(id), Some((_, None)))
    }

    pub(crate) fn failure(&self, id: &str) -> Option<Blocker> {
        self.failures.get(id).map(|(blocker, _)| blocker.clone())
    }

    pub(crate) fn start(
        &mut self,
        resources: Vec<Resource>,
        task: impl Future<Output = Outcome> + Send + 'static,
    ) {
        self.started
            .extend(resources.iter().map(|it| it.id.clone()));
        let task = self.tasks.spawn(task.in_current_span());
        self.given.insert(task.id(), resources);
    }

    /// Records the results of tasks as they finish, until none is left or the deadline has passed.
    pub(crate) async fn collect_until(&mut self, deadline: Instant) {
        while let Ok(Some(ended)) = timeout_at(deadline, self.tasks.join_next_with_id()).await {
            let task = ended.as_ref().map_or_else(JoinError::id, |(id, _)| *id);
            for resource in self.given.remove(&task).unwrap_or_default() {
                let reference = resource.reference();
                self.failures.remove(&resource.id);
                let blocker = match &ended {
                    Ok((_, Ok(deleted))) if deleted.contains(&reference) => {
                        self.deleted.push(reference);
                        continue;
                    }
                    // The task skipped it, because it had changed or gone. The next listing decides afresh.
                    Ok((_, Ok(_))) => None,
                    Ok((_, Err(error))) => Some(refused(reference, error)),
                    Err(error) => Some(crashed(reference, error)),
                };
                self.started.remove(&resource.id);
                if let Some(blocker) = blocker {
                    let retry = Instant::now() + self.retry_after;
                    let retry = blocker.waiting_can_help.then_some(retry);
                    self.failures.insert(resource.id, (blocker, retry));
                }
            }
        }
    }
}

fn refused(resource: ObjectRef, error: &CallError) -> Blocker {
    Blocker {
        waiting_can_help: !error.is_lasting(),
        ..Failure::from(error.clone()).to_blocker(resource)
    }
}

fn crashed(resource: ObjectRef, error: &JoinError) -> Blocker {
    tracing::error!(%resource, %error, "a deletion crashed");
    let message = format!("its deletion crashed: {error}");
    Blocker::passing(BlockerReason::ServiceFailing, resource, message)
        .with_remedy("It starts again. If this lasts, report it as a bug, with the log.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_deletion_that_panics_is_named_and_starts_again() {
        let [broken, sound] = ["vpc-1", "vpc-2"].map(|id| Resource {
            id: id.to_owned(),
            ..Resource::default()
        });
        let succeed = |resource: &Resource| std::future::ready(Ok(vec![resource.reference()]));
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut deletions = Deletions::new(Duration::ZERO);
        deletions.start(vec![broken.clone()], async { panic!("out of bounds") });
        deletions.start(vec![sound.clone()], succeed(&sound));
        assert!(!deletions.is_due(&broken.id));

        deletions.collect_until(deadline).await;
        let blocker = deletions.failure(&broken.id).unwrap();
        assert_eq!(blocker.object, Some(broken.reference()));
        assert!(blocker.message.contains("out of bounds") && blocker.waiting_can_help);
        assert!(deletions.is_due(&broken.id) && !deletions.is_due(&sound.id));

        deletions.start(vec![broken.clone()], succeed(&broken));
        deletions.collect_until(deadline).await;
        assert_eq!(deletions.deleted, [sound.reference(), broken.reference()]);
        assert_eq!(deletions.failure(&broken.id), None);
    }
}
