# For promtool test rules. Each series has a sample a minute.
rule_files: [../../../deploy/chart/monitoring/alerts.yaml]
tests:
  - name: only a blocker that needs a person, and that nobody asked for, calls for action
    interval: 1m
    input_series:
      - {series: 'offramp_blocked_removals{cluster="fleet/prod", reason="BudgetNeverAllows", waiting_can_help="false"}', values: 1x20}
      - {series: 'offramp_blocked_removals{cluster="fleet/prod", reason="BudgetSpent", waiting_can_help="true"}', values: 1x20}
      - {series: 'offramp_blocked_removals{cluster="fleet/prod", reason="Paused", waiting_can_help="false"}', values: 1x20}
      - {series: 'offramp_blocked_removals{cluster="fleet/prod", reason="Queued", waiting_can_help="false"}', values: 1x20}
      - {series: 'offramp_blocked_removals{cluster="fleet/prod", reason="Held", waiting_can_help="false"}', values: 1x1500}
    alert_rule_test:
      - {eval_time: 9m, alertname: OfframpRemovalNeedsAction}
      - eval_time: 11m
        alertname: OfframpRemovalNeedsAction
        exp_alerts:
          - exp_labels: {severity: warning, cluster: fleet/prod, reason: BudgetNeverAllows}
            exp_annotations:
              summary: >-
                A removal in fleet/prod is blocked by BudgetNeverAllows, and waiting will not help.
                Run kubectl offramp why cluster/fleet/prod
      - {eval_time: 23h, alertname: OfframpHoldForgotten}
      - eval_time: 24h5m
        alertname: OfframpHoldForgotten
        exp_alerts:
          - exp_labels: {severity: warning, cluster: fleet/prod}
            exp_annotations:
              summary: A Machine of fleet/prod has been on hold for a day. Run kubectl offramp why cluster/fleet/prod

  - name: a maintenance calls for action unless its Node only waits to be released
    interval: 1m
    input_series:
      - {series: 'offramp_blocked_maintenances{reason="NodeNotBack", waiting_can_help="false"}', values: 1x20}
      - {series: 'offramp_blocked_maintenances{reason="Held", waiting_can_help="false"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: OfframpMaintenanceNeedsAction}
      - eval_time: 11m
        alertname: OfframpMaintenanceNeedsAction
        exp_alerts:
          - exp_labels: {severity: warning, reason: NodeNotBack}
            exp_annotations:
              summary: >-
                A NodeMaintenance in offramp's own cluster is blocked by NodeNotBack, and waiting will not help.
                Run kubectl offramp why

  - name: the age that a former leader last reported does not count
    interval: 1m
    input_series:
      - {series: 'offramp_leader{instance="leader"}', values: 1x80}
      - {series: 'offramp_oldest_removal_seconds{cluster="fleet/prod", instance="leader"}', values: 0+60x80}
      - {series: 'offramp_leader{instance="former"}', values: 0x80}
      - {series: 'offramp_oldest_removal_seconds{cluster="fleet/prod", instance="former"}', values: 9000x80}
    alert_rule_test:
      - {eval_time: 60m, alertname: OfframpRemovalStuck}
      - eval_time: 70m
        alertname: OfframpRemovalStuck
        exp_alerts:
          - exp_labels: {severity: warning, cluster: fleet/prod}
            exp_annotations:
              summary: A Machine of fleet/prod has been leaving for over an hour. Run kubectl offramp why cluster/fleet/prod

  - name: a fail-over is no absence
    interval: 1m
    input_series:
      - {series: 'offramp_leader{instance="a"}', values: 1 1 0x20}
      - {series: 'offramp_leader{instance="b"}', values: 0 0 0 1 1 1 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: OfframpOrchestratorAbsent}
      - {eval_time: 5m, alertname: OfframpOrchestratorAbsent}
      - eval_time: 10m
        alertname: OfframpOrchestratorAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No orchestrator leads, so offramp's hooks hold deletions. Restore it. Run kubectl offramp status

  - name: the first fall-back is noticed, and is forgotten after a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'offramp_steps_total{cluster="fleet/prod", step="Drain", outcome="FellBack", reason="DrainFailing"}', values: 0x5 1x30}
      - {series: 'offramp_steps_total{cluster="fleet/prod", step="Drain", outcome="Done"}', values: 0+1x35}
    alert_rule_test:
      - {eval_time: 4m, alertname: OfframpFellBack}
      - eval_time: 8m
        alertname: OfframpFellBack
        exp_alerts:
          - exp_labels: {severity: warning, cluster: fleet/prod}
            exp_annotations:
              summary: offramp left a drain in fleet/prod to Cluster API. Run kubectl offramp history cluster/fleet/prod
      - {eval_time: 30m, alertname: OfframpFellBack}
