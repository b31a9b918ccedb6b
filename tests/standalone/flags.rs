//! A bad flag names its cause.

use offramp_tests::{process, tools};

#[tokio::test]
async fn bad_flags_stop_a_program_before_it_listens() {
    // The program, its arguments, its exit code, and words that it must print.
    let cases = [
        ("offramp-drain", "", 1, "--insecure"),
        (
            "offramp-drain",
            "--insecure --listen 0.0.0.0:0",
            1,
            "only loopback",
        ),
        (
            "offramp-node-deletion",
            "--insecure --admin-listen [::]:0",
            1,
            "only loopback",
        ),
        ("offramp-drain", "--insecure", 1, "found no kubeconfig"),
        (
            "offramp-orchestrator",
            "--drain http://127.0.0.1:1 --node-deletion http://127.0.0.1:1",
            1,
            "needs --insecure",
        ),
        (
            "offramp-orchestrator",
            "--drain x --node-deletion x --fallback-after soon",
            2,
            "is not a duration",
        ),
        ("kubectl-offramp", "drain", 2, "required"),
        (
            "kubectl-offramp",
            "drain a --timeout 1m --override-pdbs-after 1h",
            2,
            "would end the drain before",
        ),
        (
            "kubectl-offramp",
            "drain a --disable-eviction",
            2,
            "--override-pdbs-after",
        ),
        (
            "kubectl-offramp",
            "drain a --request-timeout=5s --chunk-size=0",
            1,
            "--timeout limits the whole drain",
        ),
        ("kubectl-offramp", "drain pod/web", 2, "is not a Node"),
        ("kubectl-offramp", "drain -l=", 2, "selector is empty"),
    ];
    for (program, arguments, code, words) in cases {
        let mut command = process::command(tools::program(program));
        command.args(arguments.split_whitespace());
        process::run(command).await.exits(code).says(words);
    }
}
