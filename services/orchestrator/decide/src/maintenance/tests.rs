//! Whose turn it is, on Nodes that take every write at once and never finish draining. The simulation has the rest.

use offramp::ObjectRef;
use offramp::drain::v1::{ListNodesResponse, MarkNodeResponse, NodeSelection, NodeState};
use offramp_kinds::marks::pace::Limit;
use offramp_kinds::time;

use super::*;

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn machine(runner: &str, limit: Limit) -> Maintenance {
    let spec = Spec {
        name: "patch".into(),
        subject: ObjectRef::named("Maintenance", "patch"),
        task: String::new(),
        runner: runner.into(),
        scope: String::new(),
        cluster: None,
        selection: NodeSelection {
            names: Vec::new(),
            selector: "pool".into(),
        },
        limit,
        until_rebooted: false,
        has_command: false,
        options: Default::default(),
        load_balancer_wait: Duration::ZERO,
        gone_nodes: Vec::new(),
    };
    Maintenance::resume(spec, MaintenanceStatus::default(), 0.0)
}

/// Each word is a Node: its name, and then its traits after colons.
fn nodes(words: &str) -> Vec<NodeState> {
    let node = |word: &str| {
        let has = |wanted| word.split(':').skip(1).any(|it| it == wanted);
        let changed = time::earlier(
            START,
            Duration::from_secs(if has("dead") { 120 } else { 0 }),
        );
        NodeState {
            name: word.split(':').next().unwrap().into(),
            uid: format!("{word:0>36}"),
            selected: !has("unselected"),
            zone: if has("later-zone") { "b" } else { "a" }.into(),
            control_plane: has("control"),
            ready: !has("dead") && !has("flapping"),
            ready_change_time: Some(time::to_proto(changed)),
            cordoned: has("cordoned"),
            ..NodeState::default()
        }
    };
    let mut nodes = Vec::from_iter(words.split(' ').map(node));
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes
}

/// Returns the Nodes that are out afterwards.
fn run(machine: &mut Maintenance, nodes: &mut [NodeState], steps: std::ops::Range<u32>) -> String {
    for step in steps {
        let now = START + Duration::from_millis(100) * step;
        for action in machine.step(&Situation::default(), now) {
            match action {
                Action::Call(lane, Call::List(_)) => {
                    machine.hear(
                        &lane,
                        Answer::Listed(Ok(ListNodesResponse {
                            nodes: nodes.to_vec(),
                        })),
                        now,
                    );
                }
                Action::Call(lane, Call::Mark(request)) => {
                    let node = &mut nodes[nodes
                        .binary_search_by_key(&&request.node, |it| &it.name)
                        .unwrap()];
                    let (hold, marked) = (request.hold.unwrap(), node.version == request.version);
                    if marked {
                        (node.version, node.tainted) = (node.version + 1, hold.stage().is_out());
                        node.cordoned |= node.tainted;
                        node.holds.insert(request.request, hold);
                    }
                    machine.hear(
                        &lane,
                        Answer::Marked(Ok(Box::new(MarkNodeResponse {
                            marked,
                            node: Some(node.clone()),
                        }))),
                        now,
                    );
                }
                _ => {}
            }
        }
    }
    Vec::from_iter(
        nodes
            .iter()
            .filter(|it| it.tainted)
            .map(|it| it.name.as_str()),
    )
    .join(" ")
}

#[test]
fn the_first_turns_go_to_the_right_nodes() {
    use Limit::*;
    for (case, pool, limit, expected) in [
        (
            "by zone, then by name",
            "a:later-zone b c d",
            Drains(2),
            "b c",
        ),
        (
            "a percentage is rounded down",
            "a b c d e",
            Percent(50),
            "a b",
        ),
        ("but allows one", "a b", Percent(1), "a"),
        (
            "the control plane goes first, one at a time",
            "a b:control c:control",
            Drains(2),
            "a b",
        ),
        (
            "and not while any of it is down",
            "a:control b:control:dead:unselected",
            Drains(2),
            "",
        ),
        (
            "a cordon takes nothing from it",
            "a:control b:control:cordoned:unselected",
            Drains(1),
            "a",
        ),
        (
            "what is out anyway goes first",
            "a b c:cordoned d:dead",
            Drains(3),
            "a c d",
        ),
        (
            "a pool that is all cordoned keeps to the limit",
            "a:cordoned b:cordoned c:cordoned",
            Drains(1),
            "a",
        ),
        (
            "a flap counts, and gives no turn",
            "a:flapping b",
            Drains(1),
            "",
        ),
        (
            "other pools do not count",
            "a:cordoned:unselected b",
            Drains(1),
            "b",
        ),
    ] {
        let mut machine = machine("run", limit);
        assert_eq!(
            run(&mut machine, &mut nodes(pool), 0..50),
            expected,
            "{case}"
        );
        assert!(
            !expected.is_empty() || machine.status().blockers[0].reason == "NodeUnavailable",
            "{case}"
        );
    }
}

#[test]
fn a_run_stops_once_a_later_run_of_its_name_has_written() {
    let mut nodes = nodes("a b c");
    let (mut first, mut second) = (
        machine("first", Limit::Drains(1)),
        machine("second", Limit::Drains(2)),
    );
    run(&mut first, &mut nodes, 0..20);
    assert_eq!(run(&mut second, &mut nodes, 0..20), "a b");
    run(&mut first, &mut nodes, 20..40);
    assert_eq!(
        (first.is_taken_over(), second.is_taken_over()),
        (true, false)
    );
}

#[test]
fn the_status_stays_small_with_5000_nodes_out() {
    let names = Vec::from_iter(
        (0..5000).map(|index| format!("ip-10-0-{index}.eu-west-1.compute.internal")),
    );
    let mut nodes = nodes(&names.join(" "));
    for node in &mut nodes {
        let hold = Hold {
            stage: HoldStage::Drained.into(),
            until_released: true,
            stage_time: Some(time::to_proto(START)),
            ..Hold::default()
        };
        (node.cordoned, node.tainted, node.holds) =
            (true, true, [("patch".to_owned(), hold)].into());
    }
    let mut machine = machine("", Limit::Percent(100));
    run(&mut machine, &mut nodes, 0..3);
    let status = machine.status();
    assert_eq!((status.out, status.blocker_count), (5000, 5000));
    assert!(serde_json::to_string(status).unwrap().len() < 32 << 10);
}
