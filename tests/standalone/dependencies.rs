//! What each crate may depend on.

use std::collections::{BTreeMap, BTreeSet};

use offramp_tests::tools;

/// Everything that `package` pulls in, build and test dependencies included.
fn closure(package: &str) -> BTreeSet<String> {
    let lock = std::fs::read_to_string(tools::repository().join("Cargo.lock")).unwrap();
    let mut graph = BTreeMap::<&str, Vec<&str>>::new();
    for entry in lock.split("[[package]]").skip(1) {
        let dependencies = entry
            .lines()
            .filter_map(|line| line.strip_prefix(" \"")?.split(['"', ' ']).next());
        graph
            .entry(entry.split('"').nth(1).unwrap())
            .or_default()
            .extend(dependencies);
    }
    let mut found = BTreeSet::new();
    let mut pending = vec![package];
    while let Some(next) = pending.pop() {
        for &name in &graph[next] {
            let is_new = found.insert(name.to_owned());
            if is_new {
                pending.push(name);
            }
        }
    }
    found
}

#[test]
fn the_orchestrator_depends_on_no_service_no_workload_client_and_no_aws_sdk() {
    let ours: Vec<_> = closure("offramp-orchestrator")
        .into_iter()
        .filter(|name| name.starts_with("offramp") || name.starts_with("aws"))
        .collect();
    assert_eq!(
        ours,
        [
            "offramp",
            "offramp-decide",
            "offramp-disruption",
            "offramp-kinds",
            "offramp-runtime"
        ]
    );
}

#[test]
fn the_client_crate_needs_neither_kube_nor_the_aws_sdk() {
    let all = closure("offramp");
    assert!(
        all.contains("tonic")
            && !all.iter().any(|name| ["kube", "k8s", "aws"]
                .iter()
                .any(|heavy| name.starts_with(heavy)))
    );
}

#[test]
fn each_folder_of_drain_imports_only_earlier_ones() {
    let flow = ["request", "read", "decide", "act", "explain", "calls"];
    let source = tools::repository().join("services/drain/src");
    let import = regex::Regex::new(r"\bcrate::(\w*)").unwrap();
    for (place, folder) in flow.iter().enumerate() {
        let mut pending = vec![source.join(folder)];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
                pending.extend(entries.filter(|path| !path.ends_with("tests")));
                continue;
            }
            for found in import.captures_iter(&std::fs::read_to_string(&path).unwrap()) {
                assert!(
                    flow[..=place].contains(&&found[1]),
                    "{} imports {}",
                    path.display(),
                    &found[0]
                );
            }
        }
    }
}
