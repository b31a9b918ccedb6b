//! Showing an answer once, with `--watch` whenever it changes, or with `--wait` until what it is about has ended.
//!
//! A terminal is redrawn in place. A pipe gets a line for each change, or with `-o` the whole answer again.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use console::Term;
use jiff::Timestamp;
use offramp::text::printable;
use serde::Serialize;

use crate::Ending;
use crate::page::{Format, Page};
use crate::session::Session;

/// An answer is built from what the watches have cached, so it is cheap to rebuild this often.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// How long `--wait` must have seen each of these without a break. The watches do not show a change all in one instant,
/// and a blocker that needs a person may be cured by something that is already under way.
const DONE_FOR: Duration = Duration::from_secs(2);
const BLOCKED_FOR: Duration = Duration::from_secs(10);
const FAILING_FOR: Duration = Duration::from_secs(60);
const ERROR: &str = "error";

/// An answer as one line of text for each thing that can change, keyed by that thing's name. In a pipe, `--watch`
/// prints the lines that have changed. So a line must not include an age, which would change every time.
pub(crate) type Facts = BTreeMap<String, String>;

pub(crate) trait Answer: Serialize {
    fn render(&self, page: &mut Page, now: Timestamp);
    fn facts(&self) -> Facts;
    /// For `--wait`. None while what it is about goes on by itself.
    fn ending(&self) -> Option<Ending> {
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Follow {
    Once,
    Watch,
    Wait,
}

pub(crate) async fn follow<A: Answer>(
    session: &Session,
    follow: Follow,
    build_answer: impl AsyncFn() -> anyhow::Result<A>,
) -> anyhow::Result<Ending> {
    match follow {
        Follow::Wait => wait(session, build_answer).await,
        _ => show(session, follow == Follow::Watch, build_answer)
            .await
            .map(|()| Ending::Done),
    }
}

/// Shows what `build_answer` returns: once, or under `--watch` until Ctrl-C. If its first call fails, that ends the
/// command. A later error is shown, and the watch goes on.
pub(crate) async fn show<A: Answer>(
    session: &Session,
    is_watching: bool,
    build_answer: impl AsyncFn() -> anyhow::Result<A>,
) -> anyhow::Result<()> {
    let first = build_answer().await?;
    if !is_watching {
        return session.show(&first, |page, answer| answer.render(page, Timestamp::now()));
    }
    session.catch_interrupts()?;
    let watching = async {
        let mut shown = Facts::new();
        let mut answer = Ok(first);
        loop {
            match show_next(session.format(), &answer, &mut shown) {
                Err(error) if is_reader_gone(&error) => return Ok(()),
                result => result?,
            }
            tokio::time::sleep(REFRESH_INTERVAL).await;
            answer = build_answer().await;
        }
    };
    let ending = session.interrupted.run_until_cancelled(watching).await;
    ending.unwrap_or(Ok(()))
}

/// Shows the answer as `--watch` does, until it has an ending. An interrupt is an error, as nothing has ended.
async fn wait<A: Answer>(
    session: &Session,
    build_answer: impl AsyncFn() -> anyhow::Result<A>,
) -> anyhow::Result<Ending> {
    let mut answer = Ok(build_answer().await?);
    session.catch_interrupts()?;
    let waiting = async {
        let (mut shown, mut last, mut since) = (Facts::new(), Ok(None), Instant::now());
        loop {
            show_next(session.format(), &answer, &mut shown)?;
            let state = answer.as_ref().map(A::ending).map_err(drop);
            if std::mem::replace(&mut last, state) != state {
                since = Instant::now();
            }
            match (answer, state) {
                (Err(error), _) if since.elapsed() >= FAILING_FOR => return Err(error),
                (Ok(answer), Ok(Some(ending)))
                    if since.elapsed()
                        >= if ending == Ending::Done {
                            DONE_FOR
                        } else {
                            BLOCKED_FOR
                        } =>
                {
                    return show_last(session, &answer).map(|()| ending);
                }
                _ => tokio::time::sleep(REFRESH_INTERVAL).await,
            }
            answer = build_answer().await;
        }
    };
    let ending = session.interrupted.run_until_cancelled(waiting).await;
    ending.unwrap_or_else(|| {
        Err(anyhow::anyhow!(
            "the wait was interrupted, and what it waited for goes on"
        ))
    })
}

/// The whole page, which a terminal may have had to cut and a pipe has not seen. With `-o` it is there already.
fn show_last(session: &Session, answer: &impl Answer) -> anyhow::Result<()> {
    if session.format().is_some() {
        return Ok(());
    }
    let terminal = Term::stdout();
    if terminal.is_term() {
        redraw(&terminal, "")?;
    }
    session.show(answer, |page, answer| answer.render(page, Timestamp::now()))
}

fn is_reader_gone(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn show_next<A: Answer>(
    format: Option<Format>,
    answer: &anyhow::Result<A>,
    shown: &mut Facts,
) -> anyhow::Result<()> {
    let now = Timestamp::now();
    let terminal = Term::stdout();
    if format.is_none() && terminal.is_term() {
        let mut page = Page::for_stdout();
        match answer {
            Ok(answer) => answer.render(&mut page, now),
            Err(error) => page.hanging("error: ", &format!("{error:#}")),
        }
        return Ok(redraw(&terminal, &page.into_text())?);
    }

    let facts = match (answer, format) {
        (Ok(answer), None) => answer.facts(),
        (Ok(answer), Some(format)) => return print_data_if_changed(format, answer, shown),
        // An error does not mean that anything has gone, so keep the earlier facts and add the error to them.
        (Err(error), _) => {
            let mut facts = shown.clone();
            facts.insert(ERROR.to_owned(), format!("{error:#}"));
            facts
        }
    };
    let changes = changed_lines(shown, &facts, now);
    *shown = facts;
    match format {
        None => io::stdout().write_all(changes.as_bytes())?,
        Some(_) => io::stderr().write_all(changes.as_bytes())?,
    }
    Ok(())
}

/// With `-o`, the whole encoded answer counts as a single fact, so any change prints all of it again.
fn print_data_if_changed(
    format: Format,
    answer: &impl Serialize,
    shown: &mut Facts,
) -> anyhow::Result<()> {
    let separator = match format {
        Format::Json => "",
        Format::Yaml => "---\n",
    };
    let data = format.encode(answer)?;
    let facts = Facts::from([(String::new(), data.clone())]);
    if *shown != facts {
        write!(io::stdout(), "{separator}{data}")?;
        *shown = facts;
    }
    Ok(())
}

fn changed_lines(before: &Facts, after: &Facts, now: Timestamp) -> String {
    let changed = after
        .iter()
        .filter(|(name, fact)| before.get(*name) != Some(fact))
        .map(|(name, fact)| (name, fact.as_str()));
    let gone = before
        .keys()
        .filter(|name| !after.contains_key(*name))
        .map(|name| (name, "gone"));
    let time = now.strftime("%FT%TZ");
    let line = |(name, fact)| printable(&format!("{time} {name}: {fact}")) + "\n";
    changed.chain(gone).map(line).collect()
}

fn redraw(terminal: &Term, text: &str) -> io::Result<()> {
    let (rows, columns) = terminal.size();
    let screen = fit(text, rows.into(), columns.into());
    terminal.move_cursor_to(0, 0)?;
    terminal.clear_to_end_of_screen()?;
    terminal.write_str(&screen)
}

/// Cuts `text` to the lines that fit the terminal, because text that scrolls off the top cannot be redrawn.
/// A long line may be a command, so it wraps and is never shortened.
fn fit(text: &str, rows: usize, columns: usize) -> String {
    let mut screen = String::new();
    let mut rows_used = 0;
    for line in text.lines() {
        rows_used += console::measure_text_width(line)
            .div_ceil(columns.max(1))
            .max(1);
        if rows_used + 2 > rows {
            return screen + "(more without --watch)\n";
        }
        screen = screen + line + "\n";
    }
    screen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_has_changed_gets_a_line() {
        let facts = |pairs: &[(&str, &str)]| -> Facts {
            let pairs = pairs.iter();
            pairs.map(|(a, b)| (a.to_string(), b.to_string())).collect()
        };
        let before = facts(&[("a", "Queued"), ("b", "Drain"), ("c", "Drain")]);
        let after = facts(&[("a", "Drain\nforged"), ("b", "Drain")]);
        let lines = changed_lines(&before, &after, Timestamp::UNIX_EPOCH);
        let lines: Vec<_> = lines.lines().collect();
        assert_eq!(lines.len(), 2, "{lines:?}");
        assert!(lines[0].starts_with("1970-01-01T00:00:00Z a: Drain"));
        assert_eq!(lines[1], "1970-01-01T00:00:00Z c: gone");
    }

    #[test]
    fn a_screen_counts_the_rows_of_a_line_that_wraps() {
        let long = "x".repeat(25);
        let text = format!("{long}\n\nlast\n");
        assert_eq!(fit(&text, 7, 10), text);
        assert_eq!(
            fit(&text, 6, 10),
            format!("{long}\n\n(more without --watch)\n")
        );
    }
}
