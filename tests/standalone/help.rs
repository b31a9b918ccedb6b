//! What the programs say of themselves.

use std::fs;

use offramp_tests::{process, tools};
use regex::Regex;

const SERVICES: [&str; 4] = ["drain", "node-deletion", "scale-planner", "infra-teardown"];

async fn help(arguments: &[&str]) -> String {
    let mut command = process::command(tools::program("kubectl-offramp"));
    command.args(arguments).arg("--help");
    process::run(command).await.exits(0).stdout
}

async fn subcommands() -> Vec<String> {
    let help = help(&[]).await;
    let (_, list) = help.split_once("Commands:\n").unwrap();
    let list = list.split("\n\n").next().unwrap();
    let name = Regex::new(r"(?m)^  (\S+)").unwrap();
    let names = name.captures_iter(list).map(|found| found[1].to_owned());
    names.filter(|name| name != "help").collect()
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
        let help = help(&[&command]).await;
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
