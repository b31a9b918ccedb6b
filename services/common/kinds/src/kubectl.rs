//! Commands for remedies. Each stands between backticks, and can be pasted into a shell.
//!
//! Names come from cluster objects. A budget's name may hold anything but `/` and `%`, and an owner reference anything
//! at all. So a name must stay data three times over: between the backticks, for the shell, and for kubectl.

use offramp::{ObjectRef, text};
use serde_json::Value;

pub fn command(words: &[&str]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| quote(word)).collect();
    format!("`kubectl {}`", quoted.join(" "))
}

/// One word for a shell, spelt with no backtick and nothing that [`text::printable`] would change.
pub fn quote(word: &str) -> String {
    // No shell can pass a NUL on, and the word without it could name another object.
    if word.is_empty() || word.contains('\0') {
        return "''".to_owned();
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=,".contains(c);
    // zsh expands a leading `=`.
    if word.chars().all(is_plain) && !word.starts_with('=') {
        return word.to_owned();
    }
    let needs_escape = |c: char| c == '`' || !text::is_printable(c);
    let mut quoted = String::new();
    for piece in word.split_inclusive(needs_escape) {
        let ordinary = piece.trim_end_matches(needs_escape);
        if !ordinary.is_empty() {
            quoted += &shlex::try_quote(ordinary).unwrap_or_default();
        }
        match &piece[ordinary.len()..] {
            "" => {}
            // `$(...)` would drop a line break. Not every `sh` knows this form, so nothing else uses it.
            "\n" => quoted += r"$'\n'",
            special => {
                let octal: Vec<_> = special
                    .bytes()
                    .map(|byte| format!(r"\{byte:03o}"))
                    .collect();
                quoted += &format!(r#""$(printf '{}')""#, octal.concat());
            }
        }
    }
    quoted
}

/// `kubectl VERB KIND NAME -n NAMESPACE REST`.
pub fn on_object(verb: &str, object: &ObjectRef, rest: &[&str]) -> String {
    on_objects(verb, std::slice::from_ref(object), rest)
}

/// The same for several objects of one kind and one namespace.
pub fn on_objects(verb: &str, objects: &[ObjectRef], rest: &[&str]) -> String {
    let first = objects.first().cloned().unwrap_or_default();
    // What cannot be a kind could be a flag, or a list of kinds. kubectl refuses the empty word that stands for it.
    let kind = Some(first.kind.to_lowercase()).filter(|kind| text::check_name("", kind).is_ok());
    let kind = kind.unwrap_or_default();
    let names: Vec<&str> = objects.iter().map(|object| object.name.as_str()).collect();
    let namespace: &[&str] = match first.namespace.as_str() {
        "" => &[],
        namespace => &["-n", namespace],
    };
    // Quotes do not keep kubectl from reading a name such as `--all` as a flag.
    if names.iter().any(|name| name.starts_with('-')) {
        return command(&[&[verb, &kind], namespace, rest, &["--"], &names].concat());
    }
    command(&[&[verb, &kind], &names[..], namespace, rest].concat())
}

pub fn describe(object: &ObjectRef) -> String {
    on_object("describe", object, &[])
}

pub fn patch(object: &ObjectRef, change: &Value) -> String {
    on_object(
        "patch",
        object,
        &["--type", "merge", "-p", &change.to_string()],
    )
}

/// For a change to one item of a list, which is found by its name.
pub fn strategic_patch(object: &ObjectRef, change: &Value) -> String {
    on_object(
        "patch",
        object,
        &["--type", "strategic", "-p", &change.to_string()],
    )
}

/// For a kind that `kubectl create` has no subcommand for. Not every shell's `echo` leaves a backslash alone.
pub fn apply(object: &Value) -> String {
    format!(
        "`printf %s {} | kubectl apply -f -`",
        quote(&object.to_string())
    )
}

/// Each of `settings` is `KEY=VALUE`.
pub fn annotate(object: &ObjectRef, settings: &[&str]) -> String {
    on_object("annotate", object, &[&["--overwrite"], settings].concat())
}

pub fn remove_annotation(object: &ObjectRef, key: &str) -> String {
    on_object("annotate", object, &[&format!("{key}-")])
}

/// `kubectl offramp VERB machine/NAME -n NAMESPACE REST`.
pub fn offramp(verb: &str, machine: &ObjectRef, rest: &[&str]) -> String {
    let name = format!("machine/{}", machine.name);
    command(&[&["offramp", verb, &name, "-n", &machine.namespace], rest].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_stays_one_word() {
        let node = ObjectRef::named("Node", "a; rm -r $HOME");
        assert_eq!(describe(&node), "`kubectl describe node 'a; rm -r $HOME'`");
    }

    #[test]
    fn a_shell_reads_back_exactly_the_word_that_was_quoted() {
        let words = [
            "",
            "=ls",
            "~",
            "*",
            "a  b",
            "it's",
            "\"$(echo x)\"",
            "`echo x`",
            "``",
            "a\\",
            "!!",
            "é#",
            "a\tb\r",
            "\x1b[2J",
            "\u{202e}",
            "web\n",
            "\n\n'",
        ];
        for word in words {
            let quoted = quote(word);
            assert!(
                !quoted.contains('`') && text::printable(&quoted) == quoted,
                "{quoted}"
            );
            let shell = if word.contains('\n') { "bash" } else { "sh" };
            let line = format!("printf '[%s]' {quoted}");
            let output = std::process::Command::new(shell)
                .args(["-c", &line])
                .output()
                .unwrap();
            assert_eq!(
                String::from_utf8(output.stdout).unwrap(),
                format!("[{word}]")
            );
        }
        assert_eq!(quote("web\0"), "''");
    }

    #[test]
    fn neither_a_name_nor_a_kind_becomes_a_flag() {
        let cases = [
            (
                "Job",
                "--all",
                "`kubectl delete job -n shop --force -- --all`",
            ),
            (
                "--all-namespaces",
                "web",
                "`kubectl delete '' web -n shop --force`",
            ),
            (
                "Pod,Secret",
                "web",
                "`kubectl delete '' web -n shop --force`",
            ),
            ("Job", "", "`kubectl delete job '' -n shop --force`"),
        ];
        for (kind, name, expected) in cases {
            let object = ObjectRef::new(kind, "shop", name);
            assert_eq!(on_object("delete", &object, &["--force"]), expected);
        }
    }
}
