//! Helpers for text that comes from outside: checking names before they go into URLs and selectors, escaping control
//! characters before they reach a terminal, and limiting the length of messages and lists.

use std::fmt::Display;

use crate::Failure;

/// Kubernetes' own limit for an object's name.
const MAX_NAME_LENGTH: usize = 253;

/// Accepts only what Kubernetes accepts as a name, so that it cannot widen a URL path or a selector.
pub fn check_name(what: &str, name: &str) -> Result<(), Failure> {
    let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let problem = if name.is_empty() {
        "is empty".to_owned()
    } else if name.len() > MAX_NAME_LENGTH {
        format!("is longer than {MAX_NAME_LENGTH} characters")
    } else if name.starts_with(alphanumeric)
        && name.ends_with(alphanumeric)
        && name
            .chars()
            .all(|c| alphanumeric(c) || c == '-' || c == '.')
    {
        return Ok(());
    } else {
        format!(
            "{name:?} is not a Kubernetes name: use lower-case letters and digits, with '-' or '.' between them"
        )
    };
    Err(Failure::invalid(format!("{what} {problem}")))
}

/// Whether a terminal shows the character as it is, and leaves the text around it alone.
pub fn is_printable(c: char) -> bool {
    let reorders_or_breaks = matches!(
        c,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    !c.is_control() && !reorders_or_breaks
}

/// One line that a terminal shows as it is: line breaks become spaces, other controls become escapes.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\n' | '\t' => line.push(' '),
            c if is_printable(c) => line.push(c),
            c => line.extend(c.escape_default()),
        }
    }
    line
}

/// For outside text that goes into a remedy, where backticks mark a command.
pub fn escape_backticks(text: &str) -> String {
    text.replace('`', r"\u{60}")
}

/// Splits a remedy at its first command: the text before it, the command without its backticks, and the text after it.
pub fn split_at_command(remedy: &str) -> Option<(&str, &str, &str)> {
    let starts = ["`kubectl ", "`aws ", "`printf "].map(|start| remedy.find(start));
    let (before, rest) = remedy.split_at(starts.into_iter().flatten().min()?);
    let (command, after) = rest.strip_prefix('`')?.split_once('`')?;
    Some((before, command, after))
}

/// Stands between remedies of which any one will do.
pub const ALTERNATIVE: &str = " Or: ";

/// The alternatives of a remedy. A name inside a command may hold the separator, and splits nothing.
pub fn remedies(remedy: &str) -> Vec<&str> {
    let is_outside_commands = |at: &usize| remedy[..*at].matches('`').count().is_multiple_of(2);
    let separators = remedy.match_indices(ALTERNATIVE).map(|(at, _)| at);
    let mut start = 0;
    let up_to = |end: usize| &remedy[std::mem::replace(&mut start, end + ALTERNATIVE.len())..end];
    let ends = separators.filter(is_outside_commands).chain([remedy.len()]);
    ends.map(up_to).collect()
}

/// The least harmful alternative, and how many others there are.
pub fn first_remedy(remedy: &str) -> String {
    match remedies(remedy)[..] {
        [first, ref others @ ..] if !others.is_empty() => {
            format!("{first} ({})", count(others.len(), "other way"))
        }
        _ => remedy.to_owned(),
    }
}

/// Cuts `text` to at most `max_bytes`, marking the cut. A command stays whole or goes whole, because its first half
/// could act on other objects.
pub fn clip(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let mut cut = text.floor_char_boundary(max_bytes.saturating_sub(3));
    let mut rest = text;
    while let Some((before, _, after)) = split_at_command(rest) {
        let start = text.len() - rest.len() + before.len();
        if (start..text.len() - after.len()).contains(&cut) {
            cut = start;
        }
        rest = after;
    }
    format!("{}...", &text[..cut])
}

/// `a, b, c and 4 more`.
pub fn capped_list<T: Display>(items: &[T], shown: usize) -> String {
    let head = items
        .iter()
        .take(shown)
        .map(T::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    match items.len().saturating_sub(shown) {
        0 => head,
        more => format!("{head} and {more} more"),
    }
}

/// `BudgetSpent` for the proto's `BUDGET_SPENT`.
pub fn pascal_case(name: &str) -> String {
    let words = name.split('_').filter_map(|word| word.split_at_checked(1));
    words
        .map(|(first, rest)| first.to_owned() + &rest.to_lowercase())
        .collect()
}

/// `1 pod`, `2 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_splits_only_between_its_alternatives() {
        let remedy = "Scale: `kubectl scale 'a Or: b'` Or: Wait. Or: Delete it.";
        assert_eq!(remedies(remedy)[1..], ["Wait.", "Delete it."]);
        assert_eq!(
            first_remedy(remedy),
            "Scale: `kubectl scale 'a Or: b'` (2 other ways)"
        );
        assert_eq!(
            (first_remedy("Wait."), first_remedy("")),
            ("Wait.".into(), "".into())
        );
    }

    #[test]
    fn a_name_cannot_widen_a_path_or_selector() {
        for name in [
            "",
            "..",
            "a/b",
            "a,b=c",
            "a?watch=1",
            "A",
            "-a",
            &"a".repeat(254),
        ] {
            assert!(check_name("name", name).is_err(), "{name}");
        }
        assert!(check_name("name", "ip-10-0-0-1.ec2.internal").is_ok());
    }

    #[test]
    fn controls_become_escapes() {
        assert_eq!(
            printable("a\x1b[2J\r\nb\u{202e}\u{9b}é"),
            "a\\u{1b}[2J\\r b\\u{202e}\\u{9b}é"
        );
    }

    #[test]
    fn a_command_is_never_cut_in_half() {
        let remedy = "Run `kubectl get pods` or `kubectl delete pod web -n shop` now, or wait.";
        assert_eq!(clip(remedy, 52), "Run `kubectl get pods` or ...");
        assert_eq!(clip(remedy, 61), remedy[..58].to_owned() + "...");
    }

    #[test]
    fn long_text_and_lists_are_capped() {
        assert_eq!(clip("ééééé", 8), "éé...");
        assert_eq!(capped_list(&[1, 2, 3, 4], 2), "1, 2 and 2 more");
        assert_eq!(capped_list(&[1, 2], 2), "1, 2");
    }
}
