//! The end of the reference is each program's help, as tables. `make generate` writes it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::{env, fs};

use offramp_tests::{process, tools};
use regex::Regex;

const MARKER: &str = "<!-- `make generate` writes the rest from each program's help. -->\n";
const SERVICES: [&str; 4] = ["drain", "node-deletion", "scale-planner", "infra-teardown"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Flag {
    spelling: String,
    meaning: String,
}

async fn help(command_line: &str) -> String {
    let mut words = command_line.split(' ');
    let mut command = process::command(tools::program(words.next().unwrap()));
    command.args(words).arg("-h");
    process::run(command).await.exits(0).stdout
}

async fn flags(command_line: &str) -> Vec<Flag> {
    let first_line = Regex::new(r"^ {2,6}(-\S+(?: \S+)*)(.*)$").unwrap();
    let mut flags: Vec<Flag> = Vec::new();
    let mut is_in_flag = false;
    for line in help(command_line).await.lines() {
        if let Some(found) = first_line.captures(line) {
            is_in_flag = true;
            flags.push(Flag {
                spelling: found[1].to_owned(),
                meaning: found[2].trim().to_owned(),
            });
        } else if is_in_flag && line.starts_with("       ") {
            let flag = flags.last_mut().unwrap();
            flag.meaning = format!("{} {}", flag.meaning, line.trim())
                .trim()
                .to_owned();
        } else {
            is_in_flag = false;
        }
    }
    // Every program has these two, and the text above the tables says so.
    flags
        .retain(|flag| !flag.spelling.ends_with("--help") && !flag.spelling.ends_with("--version"));
    flags
}

async fn subcommands() -> Vec<String> {
    let help = help("kubectl-offramp").await;
    let (_, list) = help.split_once("Commands:\n").unwrap();
    let list = list.split("\n\n").next().unwrap();
    let name = Regex::new(r"(?m)^  (\S+)").unwrap();
    let names = name.captures_iter(list).map(|found| found[1].to_owned());
    names.filter(|name| name != "help").collect()
}

fn write_table(page: &mut String, heading: &str, flags: &[Flag], shared: &[Flag]) {
    let variable = Regex::new(r" ?\[env: \w+=\]").unwrap();
    let own: Vec<_> = flags.iter().filter(|flag| !shared.contains(flag)).collect();
    if own.is_empty() {
        return;
    }
    write!(page, "\n### {heading}\n\n| Flag | Meaning |\n|---|---|\n").unwrap();
    for flag in own {
        let meaning = variable.replace(&flag.meaning, "");
        let row = [format!("`{}`", flag.spelling), meaning.replace('<', "&lt;")];
        writeln!(
            page,
            "| {} |",
            row.map(|it| it.replace('|', r"\|")).join(" | ")
        )
        .unwrap();
    }
}

async fn tables() -> String {
    let mut page = String::new();
    let global = flags("kubectl-offramp").await;
    write_table(
        &mut page,
        "Every command of `kubectl offramp`",
        &global,
        &[],
    );
    for command in subcommands().await {
        let own = flags(&format!("kubectl-offramp {command}")).await;
        write_table(
            &mut page,
            &format!("`kubectl offramp {command}`"),
            &own,
            &global,
        );
    }

    let orchestrator = flags("offramp-orchestrator").await;
    write_table(&mut page, "`offramp-orchestrator`", &orchestrator, &[]);
    let mut shared = flags("offramp-drain").await;
    for service in SERVICES {
        let own: BTreeSet<_> = flags(&format!("offramp-{service}"))
            .await
            .into_iter()
            .collect();
        shared.retain(|flag| own.contains(flag));
    }
    write_table(&mut page, "Every service", &shared, &[]);
    for service in SERVICES {
        let own = flags(&format!("offramp-{service}")).await;
        write_table(&mut page, &format!("`offramp-{service}`"), &own, &shared);
    }
    page
}

#[tokio::test]
async fn the_reference_has_every_flag() {
    let file = tools::repository().join("docs/reference.md");
    let reference = fs::read_to_string(&file).unwrap();
    let (written_by_hand, generated) = reference.split_once(MARKER).unwrap();
    let tables = tables().await;
    if env::var_os("OFFRAMP_GENERATE").is_some() {
        fs::write(file, [written_by_hand, MARKER, &tables].concat()).unwrap();
    } else {
        assert!(
            generated == tables,
            "the reference's flags are stale: run `make generate`"
        );
    }
}

#[tokio::test]
async fn every_program_and_the_chart_have_the_same_version() {
    let version = env!("CARGO_PKG_VERSION");
    let services = SERVICES.map(|service| format!("offramp-{service}"));
    let services = services.iter().map(String::as_str);
    for program in services.chain(["offramp-orchestrator", "kubectl-offramp"]) {
        let mut command = process::command(tools::program(program));
        command.arg("--version");
        let output = process::run(command).await.exits(0);
        assert_eq!(output.stdout, format!("{program} {version}\n"));
    }
    let chart = fs::read_to_string(tools::repository().join("deploy/chart/Chart.yaml")).unwrap();
    assert!(chart.contains(&format!("\nversion: {version}\nappVersion: {version}\n")));
}

#[tokio::test]
async fn a_commands_help_has_its_own_flags_first_and_only_the_everyday_global_ones() {
    for command in subcommands().await {
        let mut line = process::command(tools::program("kubectl-offramp"));
        line.args([&command, "--help"]);
        let help = process::run(line).await.exits(0).stdout;
        let (own, global) = help.split_once("\nGlobal options").unwrap();
        assert!(
            own.contains("--help") && !own.contains("--namespace <"),
            "{help}"
        );
        assert!(
            global.contains("--namespace <") && !help.contains("--client-key"),
            "{help}"
        );
    }
}
