use super::*;

/// Why the pods of `a1` would find no Node while it is cordoned.
fn lack(cluster: &Cluster) -> Option<Lack> {
    cluster
        .troubles(&["a1"], Departure::InTurn)
        .iter()
        .find_map(|trouble| match trouble.kind {
            TroubleKind::Stranded(lack) => Some(lack),
            _ => None,
        })
}

fn spread(key: &str, changes: Value) -> Value {
    let constraint = merged(
        term("web", key),
        &json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}),
    );
    json!({"spec": {"topologySpreadConstraints": [merged(constraint, &changes)]}})
}

#[test]
fn each_hard_rule_of_the_scheduler_is_followed() {
    let two = || Cluster::of(&["a1", "b1"]);
    let web = |changes| two().deploy("web", &["a1"], changes);
    let taint = |cluster: &mut Cluster| {
        cluster.nodes[1]["spec"] = json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]})
    };
    let port = |port: Value| json!({"spec": {"containers": [{"ports": [port]}]}});
    let near = |app| {
        json!({
            "spec": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term(app, ZONE)]}}},
        })
    };
    let on_volume_in = |zone: &str| {
        web(json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}})).with(|it| {
            it.volumes.push(json!({
                "metadata": {"labels": {ZONE: zone}}, "spec": {"claimRef": {"namespace": "n", "name": "data"}},
            }));
        })
    };
    let spread_out = |changes| two().deploy("web", &["a1", "b1"], spread(ZONE, changes));
    let cases = [
        ("plain", web(json!({})), None),
        (
            "cordoned",
            web(json!({})).with(|it| it.nodes[1]["spec"] = json!({"unschedulable": true})),
            Some(Lack::OpenNode),
        ),
        (
            "selector",
            web(json!({"spec": {"nodeSelector": {ZONE: "a"}}})),
            Some(Lack::SelectedNode),
        ),
        (
            "taint",
            web(json!({})).with(taint),
            Some(Lack::ToleratedNode),
        ),
        (
            "toleration",
            web(json!({"spec": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}}))
                .with(taint),
            None,
        ),
        ("volume here", on_volume_in("a"), Some(Lack::VolumeAccess)),
        ("regional volume", on_volume_in("a__b"), None),
        (
            "full",
            web(json!({})).deploy("big", &["b1"], cores(4)),
            Some(Lack::Resource(1)),
        ),
        (
            "finished pods take no room",
            web(json!({})).deploy(
                "big",
                &["b1"],
                merged(cores(4), &json!({"status": {"phase": "Succeeded"}})),
            ),
            None,
        ),
        (
            "a resource that no Node has",
            web(json!({"spec": {"overhead": {"a.io/gpu": "1"}}})),
            Some(Lack::Resource(3)),
        ),
        (
            "port",
            web(port(json!({"hostPort": 80}))).deploy(
                "proxy",
                &["b1"],
                port(json!({"hostPort": 80, "hostIP": "10.0.0.1"})),
            ),
            Some(Lack::HostPort),
        ),
        (
            "other protocol",
            web(port(json!({"hostPort": 80}))).deploy(
                "proxy",
                &["b1"],
                port(json!({"hostPort": 80, "protocol": "UDP"})),
            ),
            None,
        ),
        ("affinity unmet", web(near("db")), Some(Lack::Affinity)),
        (
            "affinity met",
            web(near("db")).deploy("db", &["b1"], json!({})),
            None,
        ),
        (
            "affinity met once both have moved",
            web(near("db")).deploy("db", &["a1"], cores(2)),
            None,
        ),
        ("the first of its kind", web(near("web")), None),
        (
            "anti-affinity",
            web(keeping_away_from("db", HOST)).deploy("db", &["b1"], json!({})),
            Some(Lack::AntiAffinity),
        ),
        (
            "another's anti-affinity",
            web(json!({})).deploy("db", &["b1"], keeping_away_from("web", HOST)),
            Some(Lack::AntiAffinity),
        ),
        (
            "another namespace",
            web(keeping_away_from("db", HOST)).deploy(
                "db",
                &["b1"],
                json!({"metadata": {"namespace": "m"}}),
            ),
            None,
        ),
        (
            "a cordoned Node is a domain",
            spread_out(json!({})),
            Some(Lack::Spread),
        ),
        (
            "unless taints are honoured",
            spread_out(json!({"nodeTaintsPolicy": "Honor"})),
            None,
        ),
        (
            "too few domains",
            spread_out(json!({"nodeTaintsPolicy": "Honor", "minDomains": 2})),
            Some(Lack::Spread),
        ),
        ("a wider skew", spread_out(json!({"maxSkew": 2})), None),
        (
            "a wish",
            spread_out(json!({"whenUnsatisfiable": "ScheduleAnyway"})),
            None,
        ),
    ];
    for (name, cluster, expected) in cases {
        assert_eq!(lack(&cluster), expected, "{name}");
    }
}

#[test]
fn a_removed_node_is_no_domain() {
    let cluster = Cluster::of(&["a1", "b1"]).deploy("web", &["a1", "b1"], spread(HOST, json!({})));
    assert_eq!(cluster.causes(&["a1"], Departure::Together), []);
}

#[test]
fn room_that_depends_on_the_scheduler_is_in_doubt() {
    // There are one and three cores free. If the small pod takes of the three, the large one is left out.
    let cluster = Cluster::of(&["a1", "b1", "b2"])
        .deploy("small", &["a1"], cores(1))
        .deploy("large", &["a1"], cores(3))
        .deploy("filler", &["b1", "b1", "b1", "b2"], cores(1));
    let finding = cluster.findings(&["a1"], Departure::InTurn).remove(0);
    assert_eq!(
        (finding.cause(), finding.workload.unwrap().name.as_str()),
        (Cause::NoRoom, "large")
    );
    assert!(
        finding.message.contains("might") && finding.doubt.contains("where the scheduler puts")
    );
}

#[test]
fn what_it_cannot_know_is_said() {
    let cluster = Cluster::of(&["a1"])
        .deploy(
            "batch",
            &["a1"],
            json!({"spec": {"schedulerName": "volcano"}}),
        )
        .with(|it| it.nodes[0]["metadata"]["labels"]["karpenter.sh/nodepool"] = json!("default"));
    let doubt = cluster.findings(&["a1"], Departure::InTurn).remove(0).doubt;
    assert!(
        doubt.contains("Karpenter") && doubt.contains("volcano"),
        "{doubt}"
    );
    let snapshot = cluster.snapshot();
    let notes = unknowns(
        &Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap(),
        &[0],
    )
    .join("\n");
    assert!(notes.contains("another scheduler"), "{notes}");
}

#[test]
fn what_is_kept_of_a_pod_does_not_grow_with_its_environment() {
    let environment = vec![json!({"name": "SETTING", "value": "x".repeat(100)}); 100];
    let fat = json!({"metadata": {"annotations": {"notes": "x".repeat(5000)}}, "spec": {"containers": [{"env": environment}]}});
    let bytes = |changes| {
        Cluster::of(&["a1"])
            .deploy("web", &["a1"; 100], changes)
            .snapshot()
            .bytes()
    };
    assert_eq!(bytes(fat), bytes(json!({"spec": {"containers": [{}]}})));
}

#[test]
fn a_forecast_ends_where_its_caller_stops_it() {
    let snapshot = Cluster::of(&["a1", "a2"])
        .deploy("web", &["a1"; 4], json!({}))
        .snapshot();
    let model = Model::new(&snapshot, |_| DrainStyle::default(), &[]).unwrap();
    let checks = std::cell::Cell::new(0);
    let is_stopped = || checks.replace(checks.get() + 1) >= 2;
    let answer = Forecaster::new(&model)
        .until(&is_stopped)
        .foresee(&[0], Departure::InTurn);
    assert_eq!(answer.unwrap_err().reason, offramp::ErrorReason::TooLarge);
    assert!(checks.get() < 10, "it went on for {checks:?}");
}
