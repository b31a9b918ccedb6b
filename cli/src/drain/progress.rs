//! Live progress: a status line on a terminal, plain lines in a pipe.

use std::{io::IsTerminal, time::Duration};

use indicatif::{ProgressBar, ProgressStyle};
use offramp::text::printable;

use crate::page::{self, Page};
use crate::session::Session;

pub(crate) struct ProgressPrinter {
    spinner: Option<ProgressBar>,
    /// Standard output is kept for the answer under `-o`.
    to_stderr: bool,
}

impl ProgressPrinter {
    pub(crate) fn new(session: &Session) -> Self {
        Self::start(session.wants_data())
    }

    pub(crate) fn without_status(session: &Session) -> Self {
        Self {
            spinner: None,
            to_stderr: session.wants_data(),
        }
    }

    /// Always prints to standard error, for a command that keeps standard output for its final answer.
    pub(crate) fn on_stderr() -> Self {
        Self::start(true)
    }

    fn start(to_stderr: bool) -> Self {
        let spinner =
            (std::io::stdout().is_terminal() && std::io::stderr().is_terminal()).then(|| {
                let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")
                    .unwrap_or_else(|_| ProgressStyle::default_spinner());
                let spinner = ProgressBar::new_spinner().with_style(style);
                spinner.enable_steady_tick(Duration::from_millis(120));
                spinner
            });
        Self { spinner, to_stderr }
    }

    /// Replaces the status line. A pipe has none.
    pub(crate) fn status(&self, text: &str) {
        if let Some(spinner) = &self.spinner {
            spinner.set_message(printable(text));
        }
    }

    pub(crate) fn line(&self, text: &str) {
        self.write(|page| page.line(text));
    }

    pub(crate) fn write(&self, render: impl FnOnce(&mut Page)) {
        let mut page = Page::for_stdout();
        render(&mut page);
        let text = page.into_text();
        let print = || {
            if self.to_stderr {
                page::warn(text.trim_end())
            } else {
                page::print(&text)
            }
        };
        match &self.spinner {
            Some(spinner) => spinner.suspend(print),
            None => print(),
        }
    }
}

impl Drop for ProgressPrinter {
    fn drop(&mut self) {
        self.spinner.iter().for_each(ProgressBar::finish_and_clear);
    }
}
