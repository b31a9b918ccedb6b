//! Commands for remedies. Each stands between backticks, and can be pasted into a shell.
//!
//! Names come from cluster objects, so every word is quoted unless it is plainly harmless.

use offramp::ObjectRef;
use serde_json::Value;

pub fn command(words: &[&str]) -> String {
    let is_plain = |word: &str| {
        word.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./=,".contains(c))
    };
    let quoted = words.iter().map(|word| match is_plain(word) {
        true => (*word).into(),
        false => shlex::try_quote(word).unwrap_or_default(),
    });
    format!("`kubectl {}`", quoted.collect::<Vec<_>>().join(" "))
}

/// `kubectl VERB KIND NAME -n NAMESPACE REST`.
pub fn on_object(verb: &str, object: &ObjectRef, rest: &[&str]) -> String {
    let kind = object.kind.to_lowercase();
    let mut words = vec![verb, &kind, &object.name];
    if !object.namespace.is_empty() {
        words.extend(["-n", &object.namespace]);
    }
    words.extend(rest);
    command(&words)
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
}
