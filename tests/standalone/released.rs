//! The flags and records of every release, as `tests/released/` keeps them, still work.

use std::collections::{BTreeMap, BTreeSet};

use offramp_kinds::records::{ClusterTeardown, MachineRemoval};
use offramp_tests::{process, released, tools};
use serde_json::{from_value, json};

#[tokio::test]
async fn every_released_flag_is_still_accepted() {
    for file in released::files("flags.json") {
        let commands: BTreeMap<String, Vec<String>> = from_value(released::json(&file)).unwrap();
        for (command_line, flags) in commands {
            let mut words = command_line.split(' ');
            let program = tools::program(words.next().unwrap());
            // The global options are listed in the program's own help.
            let mut help = String::new();
            for subcommand in [Vec::from_iter(words), Vec::new()] {
                let mut command = process::command(&program);
                command.args(subcommand).arg("--help");
                help += &process::run(command).await.exits(0).stdout;
            }

            // A flag counts only where the help defines it, not where a description mentions it.
            let accepted: BTreeSet<&str> = help
                .lines()
                .filter(|line| line.trim_start().starts_with('-'))
                .filter_map(|line| {
                    line.split([' ', '[', '=', ','])
                        .find(|word| word.starts_with("--"))
                })
                .collect();
            for flag in flags {
                assert!(
                    accepted.contains(flag.as_str()),
                    "{command_line} lost {flag}"
                );
            }
        }
    }
}

#[test]
fn every_released_record_opens_whole() {
    for stored in released::records() {
        let written_back = match stored["kind"].as_str().unwrap() {
            "MachineRemoval" => json!(from_value::<MachineRemoval>(stored.clone()).unwrap()),
            "ClusterTeardown" => json!(from_value::<ClusterTeardown>(stored.clone()).unwrap()),
            other => panic!("no type reads a {other}"),
        };
        assert_eq!(written_back, stored);
    }
}
