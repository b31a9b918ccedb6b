//! What each crate may depend on.

use std::collections::{BTreeMap, BTreeSet};

use offramp_tests::tools;
use regex::Regex;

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
            "offramp-drive",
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

/// The first segment of each path in `crate::...` or `crate::{...}`.
fn names_from_crate(source: &str) -> Vec<String> {
    let import = Regex::new(r"\bcrate::(?:\{([^;]*)\};|(\w+))").unwrap();
    let rest_of_path = Regex::new(r"::(\{[^}]*\}|\w+)").unwrap();
    let mut names = Vec::new();
    for found in import.captures_iter(source) {
        let paths = found.get(1).or(found.get(2)).unwrap().as_str();
        let firsts = rest_of_path.replace_all(paths, "");
        names.extend(
            firsts
                .replace(',', " ")
                .split_whitespace()
                .map(String::from),
        );
    }
    names
}

#[test]
fn each_module_imports_only_earlier_ones() {
    let flows = [
        ("drain", "request read decide act explain calls"),
        (
            "common/forecast",
            "resources quota snapshot trouble model world run forecaster findings",
        ),
        (
            "common/disruption",
            "pod selector deployment rules class budget eligibility webhook remedies refusal",
        ),
        (
            "scale-planner",
            "candidate machines input plan read refusals handshake apply check",
        ),
    ];
    for (package, flow) in flows {
        let source = tools::repository()
            .join("services")
            .join(package)
            .join("src");
        let root = std::fs::read_to_string(source.join("lib.rs")).unwrap();
        let flow: Vec<_> = flow.split(' ').collect();
        for (place, module) in flow.iter().enumerate() {
            // A name may also come through the crate's root, as an alias or from an earlier module.
            let earlier = flow[..=place].join("|");
            let is_allowed = |name: &str| {
                let in_root =
                    Regex::new(&format!(r"pub (type |use ({earlier})::[^;]*\b){name}\b")).unwrap();
                flow[..=place].contains(&name) || in_root.is_match(&root)
            };
            let folder = Some(source.join(module)).filter(|it| it.is_dir());
            let mut pending = vec![folder.unwrap_or(source.join(format!("{module}.rs")))];
            while let Some(path) = pending.pop() {
                if path.is_dir() {
                    let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
                    pending.extend(entries.filter(|path| path.file_stem().unwrap() != "tests"));
                    continue;
                }
                for name in names_from_crate(&std::fs::read_to_string(&path).unwrap()) {
                    assert!(is_allowed(&name), "{} imports {name}", path.display());
                }
            }
        }
    }
}
