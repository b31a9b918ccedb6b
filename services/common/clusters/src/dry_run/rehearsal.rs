//! Sends a forecast's dry runs at a limited rate, and says which were not sent.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use kube::Client;
use offramp::text;
use offramp_forecast::{Probe, Rejection, Request, Snapshot};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::{Unanswered, dry_run};

const DRY_RUNS_PER_SECOND: u32 = 50;
/// A slow webhook slows the rehearsal down, and gets no more requests than this at a time.
const DRY_RUNS_AT_ONCE: usize = 16;
const NAMES_SHOWN: usize = 3;

type Answer = Result<Option<Rejection>, Unanswered>;

/// What became of a rehearsal.
#[derive(Default)]
pub struct Rehearsal {
    pub answered: usize,
    pub unanswered: usize,
    pub notes: Vec<String>,
    /// Trouble with the API server, which makes a check no pass.
    pub unchecked: Vec<String>,
}

impl Rehearsal {
    /// Sends the probes until `time` is up, and adds the answers to the snapshot.
    pub async fn run(
        client: &Client,
        probes: Vec<Probe>,
        time: Duration,
        snapshot: &mut Snapshot,
    ) -> Self {
        Self::of(send(client, probes, time).await, snapshot)
    }

    /// A probe that has none was not sent in time.
    fn of(answers: Vec<(Probe, Option<Answer>)>, snapshot: &mut Snapshot) -> Self {
        let mut rehearsal = Self::default();
        // By why: whether it is a failure, the first of the API server's words, and what was left out.
        let mut gaps = BTreeMap::<_, (String, BTreeSet<_>)>::new();
        for (probe, answer) in answers {
            let (is_failure, why, words) = match answer {
                Some(Ok(rejection)) => {
                    snapshot.add_answer(probe, rejection);
                    rehearsal.answered += 1;
                    continue;
                }
                Some(Err(Unanswered::NoRight(words))) => (false, "for want of a right", words),
                Some(Err(Unanswered::NotSupported(words))) => {
                    (false, "because a webhook has side effects", words)
                }
                Some(Err(Unanswered::Gone)) => {
                    (false, "because they changed meanwhile", String::new())
                }
                Some(Err(Unanswered::Failed(words))) => (true, "because of an error", words),
                None => (false, "because the time was up", String::new()),
            };
            rehearsal.unanswered += 1;
            let (_, left_out) = gaps
                .entry((is_failure, why))
                .or_insert((words, BTreeSet::new()));
            left_out.insert(probe.about.to_string());
        }
        for ((is_failure, why), (words, left_out)) in gaps {
            let names = text::capped_list(&Vec::from_iter(left_out), NAMES_SHOWN);
            let words = text::clip(&words, 500);
            let line = format!("Not rehearsed in full, {why}: {names}. {words}")
                .trim_end()
                .to_owned();
            match is_failure {
                true => rehearsal.unchecked.push(line),
                false => rehearsal.notes.push(line),
            }
        }
        rehearsal
    }
}

async fn send(client: &Client, probes: Vec<Probe>, time: Duration) -> Vec<(Probe, Option<Answer>)> {
    let ask = |probe: &Probe| {
        let (client, request, object) = (client.clone(), probe.request, probe.object.clone());
        async move {
            match dry_run(&client, request, &object).await {
                // A connection may have broken, and a dry run is safe to repeat.
                Err(Unanswered::Failed(_)) => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    dry_run(&client, request, &object).await
                }
                answer => answer,
            }
        }
    };
    let right = |probe: &Probe| (probe.request, probe.object.namespace.clone());
    let answers = paced(&probes, right, ask, time).await;
    probes.into_iter().zip(answers).collect()
}

/// A right that is missing is not tried again, so that a caller who may only read fills no audit log.
async fn paced<T, Asking: Future<Output = Answer> + Send + 'static>(
    probes: &[T],
    right: impl Fn(&T) -> (Request, String),
    ask: impl Fn(&T) -> Asking,
    time: Duration,
) -> Vec<Option<Answer>> {
    let mut answers: Vec<_> = probes.iter().map(|_| None).collect();
    let mut missing_rights = HashMap::<_, String>::new();
    let mut under_way = JoinSet::new();
    let mut pace = interval(Duration::from_secs(1) / DRY_RUNS_PER_SECOND);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut next = 0;
    let work = async {
        loop {
            while let Some(words) = probes
                .get(next)
                .and_then(|it| missing_rights.get(&right(it)))
            {
                answers[next] = Some(Err(Unanswered::NoRight(words.clone())));
                next += 1;
            }
            tokio::select! {
                biased;
                Some(ended) = under_way.join_next() => if let Ok((at, answer)) = ended {
                    if let Err(Unanswered::NoRight(words)) = &answer {
                        missing_rights.insert(right(&probes[at]), String::clone(words));
                    }
                    answers[at] = Some(answer);
                },
                _ = pace.tick(), if next < probes.len() && under_way.len() < DRY_RUNS_AT_ONCE => {
                    let (at, asking) = (next, ask(&probes[next]));
                    under_way.spawn(async move { (at, asking.await) });
                    next += 1;
                }
                else => break,
            }
        }
    };
    let _ = timeout(time, work).await;
    answers
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How many of 1,000 probes in two namespaces are sent, and how many have an outcome, after 10 s.
    async fn counts(delay: Duration, has_right: bool) -> (usize, usize) {
        let sent = Cell::new(0);
        let ask = |_: &usize| {
            sent.set(sent.get() + 1);
            async move {
                tokio::time::sleep(delay).await;
                has_right
                    .then_some(None)
                    .ok_or(Unanswered::NoRight(String::new()))
            }
        };
        let right = |probe: &usize| (Request::Creation, (probe % 2).to_string());
        let answers = paced(
            &Vec::from_iter(0..1000),
            right,
            ask,
            Duration::from_millis(9990),
        )
        .await;
        (sent.get(), answers.iter().flatten().count())
    }

    #[tokio::test(start_paused = true)]
    async fn a_rehearsal_keeps_to_its_rate_and_its_time_and_stops_asking_without_the_right() {
        let quick = Duration::from_millis(1);
        assert_eq!(counts(quick, true).await, (500, 500));
        assert_eq!(
            counts(Duration::from_secs(30), true).await,
            (DRY_RUNS_AT_ONCE, 0)
        );
        assert_eq!(counts(quick, false).await, (2, 1000));
    }
}
