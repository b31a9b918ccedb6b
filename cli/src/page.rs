//! Laying text out for a terminal or a pipe.
//!
//! Names and messages come from clusters and from AWS, and may hold control characters. `Page` and `Format::encode`
//! escape those. `print` and `warn` do not: they write their text as it is.

use std::io::Write;

use comfy_table::{Table, presets};
use offramp::text::{is_printable, printable, remedies, split_at_command};
use serde::Serialize;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Json,
    Yaml,
}

impl Format {
    pub(crate) fn encode(self, answer: &impl Serialize) -> anyhow::Result<String> {
        let text = match self {
            Self::Json => serde_json::to_string_pretty(answer)? + "\n",
            Self::Yaml => serde_saphyr::to_string(answer)?,
        };
        // The encoders leave some control characters unescaped. In a JSON string, `\uXXXX` means the same character.
        let escape = |c: char| {
            if c == '\n' || is_printable(c) {
                c.to_string()
            } else {
                format!("\\u{:04x}", u32::from(c))
            }
        };
        Ok(text.chars().map(escape).collect())
    }
}

pub(crate) struct Page {
    /// None in a pipe, where a line must stay one line for grep.
    width: Option<usize>,
    text: String,
}

impl Page {
    pub(crate) fn new(width: Option<usize>) -> Self {
        Self {
            width,
            text: String::new(),
        }
    }

    pub(crate) fn for_stdout() -> Self {
        Self::new(
            console::Term::stdout()
                .size_checked()
                .map(|(_, columns)| usize::from(columns).clamp(40, 120)),
        )
    }

    pub(crate) fn into_text(self) -> String {
        self.text
    }

    /// Adds a blank line, unless the page is empty or already ends with one.
    pub(crate) fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    pub(crate) fn line(&mut self, text: &str) {
        self.hanging("", text);
    }

    /// Like [`Self::hanging`], but each alternative starts a line, and on a terminal each command in backticks gets an
    /// unwrapped line of its own.
    ///
    /// A name or a quoted message can hold backticks too. So this is only for text that offramp wrote, in which
    /// anything else has passed through `kubectl::quote` or `text::escape_backticks`.
    pub(crate) fn remedy(&mut self, lead: &str, text: &str) {
        let indent = " ".repeat(console::measure_text_width(lead));
        for (index, remedy) in remedies(text).into_iter().enumerate() {
            match index {
                0 => self.one_remedy(lead, remedy),
                _ => self.one_remedy(&indent, &format!("Or: {remedy}")),
            }
        }
    }

    /// A pipe is a log, in which one thing that happened is one line.
    pub(crate) fn is_pipe(&self) -> bool {
        self.width.is_none()
    }

    fn one_remedy(&mut self, lead: &str, text: &str) {
        let Some((before, command, after)) =
            split_at_command(text).filter(|_| self.width.is_some())
        else {
            return self.hanging(lead, text);
        };
        let indent = " ".repeat(console::measure_text_width(lead));
        self.hanging(lead, before);
        self.unwrapped(&format!("{indent}  {command}"));
        let after = after.trim_start_matches(['.', ' ']);
        if !after.is_empty() {
            self.one_remedy(&indent, after);
        }
    }

    /// For a command, which has to stay one line to be copied.
    pub(crate) fn unwrapped(&mut self, line: &str) {
        self.text.push_str(&printable(line));
        self.text.push('\n');
    }

    /// Writes `lead` and then `text` with a hanging indent: wrapped lines start under the first character of `text`.
    /// A word is never broken, so that names are easy to copy.
    pub(crate) fn hanging(&mut self, lead: &str, text: &str) {
        // textwrap drops the lead of an empty text.
        if text.is_empty() {
            return self.unwrapped(lead.trim_end());
        }
        let (lead, text) = (&printable(lead), printable(text));
        let indent = " ".repeat(console::measure_text_width(lead));
        let options = textwrap::Options::new(self.width.unwrap_or(usize::MAX))
            .initial_indent(lead)
            .subsequent_indent(&indent)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        self.text
            .push_str(textwrap::fill(&text, options).trim_end());
        self.text.push('\n');
    }

    pub(crate) fn table(
        &mut self,
        header: &[&str],
        rows: impl IntoIterator<Item: AsRef<[String]>>,
    ) {
        let rows = Vec::from_iter(rows);
        self.table_with(header, &rows, |row| row.as_ref().to_vec(), |_, _| {});
    }

    /// Says how many rows a table of the whole fleet leaves out, if any.
    pub(crate) fn more_rows(&mut self, more: usize) {
        if more > 0 {
            self.line(&format!(
                "and {more} more; narrow it with -n, or use -o json"
            ));
        }
    }

    /// A row for each item. `beneath` may add lines under it: prose reads better there than in a narrow column.
    pub(crate) fn table_with<T>(
        &mut self,
        header: &[&str],
        items: &[T],
        row: impl Fn(&T) -> Vec<String>,
        beneath: impl Fn(&mut Self, &T),
    ) {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(header);
        for item in items {
            table.add_row(row(item).iter().map(|cell| printable(cell)));
        }
        table.column_iter_mut().for_each(|column| {
            column.set_padding((0, 2));
        });
        for (index, line) in table.lines().enumerate() {
            self.text.push_str(line.trim_end());
            self.text.push('\n');
            if let Some(item) = index.checked_sub(1).and_then(|row| items.get(row)) {
                beneath(self, item);
            }
        }
    }
}

/// Write errors are ignored. A closed pipe, as after `| head`, must not stop a drain half-way.
pub(crate) fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

pub(crate) fn warn(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_never_wrapped() {
        let mut page = Page::new(Some(20));
        page.remedy("do: ", "Run: `kubectl annotate pod web a=b` Or wait.");
        assert_eq!(
            page.into_text(),
            "do: Run:\n      kubectl annotate pod web a=b\n    Or wait.\n"
        );
    }

    #[test]
    fn only_a_remedy_has_commands() {
        let mut page = Page::new(Some(80));
        page.hanging("why: ", "a`kubectl get pods`; refuses");
        assert_eq!(page.into_text(), "why: a`kubectl get pods`; refuses\n");
    }

    #[test]
    fn a_lead_with_no_text_is_still_shown() {
        let mut page = Page::new(Some(80));
        page.hanging("  blocked  0  ", "");
        assert_eq!(page.into_text(), "  blocked  0\n");
    }

    #[test]
    fn control_characters_never_reach_the_terminal() {
        let hostile = "a\x1b]0;title\x07\r\u{9b}2J\u{202e}\x7f";
        let mut page = Page::new(Some(80));
        page.hanging(hostile, hostile);
        page.table(&["NAME"], [[hostile.to_owned()]]);
        let json = Format::Json.encode(&hostile).unwrap();
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), hostile);
        for output in [
            page.into_text(),
            json,
            Format::Yaml.encode(&hostile).unwrap(),
        ] {
            assert!(
                output
                    .chars()
                    .all(|c| c == '\n' || c.is_ascii_graphic() || c == ' '),
                "{output:?}"
            );
        }
    }
}
