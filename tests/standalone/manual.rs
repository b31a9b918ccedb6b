//! The reference lists every name that offramp reads, stores or shows, and the manual's links lead somewhere.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use offramp::scale_planner::v1::Cause;
use offramp::{BlockerReason, ErrorReason};
use offramp_kinds::records::{
    EventReason, ForceMethod, MaintenancePhase, Outcome, OverallOutcome, Reason, State, Step,
    SurgeOutcome, TeardownPhase,
};
use offramp_kinds::{patience, time};
use offramp_tests::tools;
use regex::Regex;

const REFERENCE: &str = "reference.md";

fn page(name: &str) -> String {
    fs::read_to_string(tools::repository().join("docs").join(name)).unwrap()
}

#[track_caller]
fn assert_lists(page_name: &str, names: impl IntoIterator<Item = impl Display>) {
    let text = page(page_name);
    let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    assert!(!names.is_empty(), "the search found nothing to look for");
    let lacking: Vec<_> = names
        .iter()
        .filter(|name| !text.contains(&format!("`{name}`")))
        .collect();
    assert!(lacking.is_empty(), "{page_name} lacks {lacking:?}");
}

fn files_below(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_below(&path, extension));
        } else if path.extension().is_some_and(|it| it == extension) {
            files.push(path);
        }
    }
    files
}

/// The groups of every match of `pattern` in the product's Rust source, without its tests.
fn find_in_product<const GROUPS: usize>(pattern: &str) -> BTreeSet<[String; GROUPS]> {
    let pattern = Regex::new(pattern).unwrap();
    let root = tools::repository();
    let mut found = BTreeSet::new();
    for folder in ["cli", "services", "proto/rust"] {
        for file in files_below(&root.join(folder), "rs") {
            if file
                .strip_prefix(&root)
                .unwrap()
                .to_string_lossy()
                .contains("tests")
            {
                continue;
            }
            let source = fs::read_to_string(file).unwrap();
            let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let matches = pattern.captures_iter(source);
            found.extend(matches.map(|it| it.extract::<GROUPS>().1.map(str::to_owned)));
        }
    }
    found
}

#[test]
fn the_runbook_has_every_blocker_reason() {
    let reasons = (1..).map_while(|value| BlockerReason::try_from(value).ok());
    assert_lists("runbook.md", reasons.map(BlockerReason::label));
}

#[test]
fn the_runbook_gives_each_blocker_the_time_that_the_code_has() {
    let runbook = page("runbook.md");
    let section = runbook
        .split("\n## ")
        .find(|it| it.starts_with("When waiting stops helping"));
    let rows: Vec<Vec<_>> = section
        .unwrap()
        .lines()
        .map(|row| row.split(" | ").collect())
        .collect();
    let times_of = |name: &str| -> Vec<_> {
        let own = rows
            .iter()
            .filter(|cells| cells.len() > 1 && cells[0].contains(name));
        own.map(|cells| time::parse_duration(cells[1].trim_end_matches(" |")).unwrap())
            .collect()
    };
    for reason in (1..).map_while(|value| BlockerReason::try_from(value).ok()) {
        let expected = Vec::from_iter(patience::of(reason).filter(|it| !it.is_zero()));
        assert_eq!(
            times_of(&format!("`{}`", reason.label())),
            expected,
            "{reason:?}"
        );
    }
    assert_eq!(times_of("webhook"), [patience::WEBHOOK_DOWN]);
}

#[test]
fn the_page_on_check_has_every_cause() {
    let causes = (1..).map_while(|value| Cause::try_from(value).ok());
    assert_lists("check.md", causes.map(|cause| format!("{cause:?}")));
}

#[test]
fn the_page_on_check_pairs_each_cause_with_each_blocker_that_has_another_name() {
    let mut in_code = find_in_product(r"\(\s*Cause::(\w+),\s*(?:Blocker)?Reason::(\w+),?\s*\)");
    let reversed = find_in_product(r"\(\s*(?:Blocker)?Reason::(\w+),\s*Cause::(\w+),?\s*\)");
    in_code.extend(reversed.into_iter().map(|[reason, cause]| [cause, reason]));
    in_code.retain(|[cause, reason]| {
        cause != reason && reason != "Unspecified" && cause != "Unspecified"
    });

    let page = page("check.md");
    let section = page.split("\n### Where the names differ\n").nth(1).unwrap();
    let section = section.split("\n#").next().unwrap();
    let row = Regex::new(r"(?m)^\| `(\w+)` \| `(\w+)` \|").unwrap();
    let rows = row
        .captures_iter(section)
        .map(|it| it.extract().1.map(str::to_owned));
    assert_eq!(rows.collect::<BTreeSet<[String; 2]>>(), in_code);
}

#[test]
fn the_manual_has_every_state_step_outcome_and_reason() {
    assert_lists(REFERENCE, State::ALL);
    assert_lists("machines.md", Step::ALL);
    assert_lists("status.md", OverallOutcome::ALL);
    assert_lists(REFERENCE, Outcome::ALL);
    assert_lists(REFERENCE, Reason::ALL);
    assert_lists(REFERENCE, ForceMethod::ALL);
    assert_lists(REFERENCE, EventReason::ALL);
    assert_lists(REFERENCE, SurgeOutcome::ALL);
    assert_lists(REFERENCE, TeardownPhase::ALL);
    assert_lists(REFERENCE, MaintenancePhase::ALL);
    let errors = (1..).map_while(|value| ErrorReason::try_from(value).ok());
    let short = |error: ErrorReason| error.as_str_name().trim_start_matches("ERROR_REASON_");
    assert_lists(REFERENCE, errors.map(short));
}

#[test]
fn the_reference_has_every_label_and_annotation() {
    let keys = find_in_product::<1>(r#""(offramp\.dev/[\w-]+|[\w.-]+/offramp)""#);
    assert_lists(REFERENCE, keys.into_iter().map(|[key]| key));
}

#[test]
fn the_reference_has_every_metric() {
    let metrics = find_in_product(r#"\b(counters|stopwatches|gauges|durations)\(\s*"(\w+)""#);
    let exposed = metrics.into_iter().map(|[kind, name]| match kind.as_str() {
        "counters" | "stopwatches" => format!("offramp_{name}_total"),
        _ => format!("offramp_{name}"),
    });
    assert_lists(REFERENCE, exposed);
}

#[test]
fn the_reference_gives_each_limit_the_value_that_the_code_has() {
    let constants = find_in_product(r"const (\w+): u\w+ = ([\d_]+);");
    let reference = page(REFERENCE).replace(',', "").replace('\n', " ");
    for (constant, words) in [
        ("MAX_OBJECTS", "{} objects"),
        ("MAX_TOPOLOGY_KEYS", "{} topology keys"),
        ("MAX_SELECTED_PAIRS", "{} pairs"),
        ("MAX_NAMED_NODES", "{} in a NodeMaintenance or a check"),
        ("MAX_AWS_NAME_LENGTH", "{} characters for a cluster's name"),
        ("MAX_REQUEST_NAME_LENGTH", "{} for a maintenance"),
        ("MAX_REASON_BYTES", "{} bytes for a hold's reason"),
        ("MAX_WINDOW_BYTES", "{} bytes for a window"),
        ("MAX_REGIONS", "{} regions"),
        ("REQUESTS_PER_SECOND", "{} requests a second"),
        ("DRY_RUNS_PER_SECOND", "{} dry runs a second"),
        ("MAX_BLOCKERS", "{} blockers"),
        ("MAX_FINDINGS", "{} findings"),
        ("MAX_LISTED", "{} entries"),
        ("MAX_MOVED_PODS", "{} moved pods"),
        ("MAX_HISTORY_ENTRIES", "{} longest waits"),
    ] {
        let found = constants.iter().find(|[name, _]| name == constant);
        let [_, value] = found.unwrap_or_else(|| panic!("the code has no {constant}"));
        let claim = words.replace("{}", &value.replace('_', ""));
        assert!(
            reference.contains(&format!(" {claim}")),
            "the reference does not say {claim:?}"
        );
    }
}

/// The manual is read by somebody who is tired, so it may not grow without notice.
#[test]
fn the_manual_is_short() {
    let words = |page: PathBuf| fs::read_to_string(page).unwrap().split_whitespace().count();
    let count: usize = written_pages().into_iter().map(words).sum();
    assert!(count < 24_000, "the manual has {count} words");
}

/// All but the page of the API, which is generated and has anchors of its own.
fn written_pages() -> Vec<PathBuf> {
    let mut pages = files_below(&tools::repository().join("docs"), "md");
    pages.retain(|page| !page.ends_with("api.md"));
    pages.push(tools::repository().join("README.md"));
    pages
}

#[test]
fn every_link_within_the_manual_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]+))?\)").unwrap();
    let mut pages = written_pages();
    pages.push(tools::repository().join("CHANGELOG.md"));
    let mut broken = Vec::new();
    for page in pages {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let target = match &found[1] {
                "" => page.clone(),
                path => page.with_file_name(path),
            };
            let has_anchor = |anchor: regex::Match| anchors(&target).contains(anchor.as_str());
            if !target.exists() || !found.get(2).is_none_or(has_anchor) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// As GitHub derives them from headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(page).unwrap();
    let headings = text.lines().filter(|line| line.starts_with('#'));
    let is_kept = |it: &char| it.is_alphanumeric() || matches!(it, ' ' | '-' | '_');
    headings
        .map(|heading| heading.chars().filter(is_kept).collect::<String>())
        .map(|heading| heading.trim().to_lowercase().replace(' ', "-"))
        .collect()
}
