groups:
  - name: offramp
    rules:
      - alert: OfframpRemovalNeedsAction
        expr: sum by (cluster, reason) (offramp_blocked_removals{waiting_can_help="false", reason!~"Paused|Held|Queued"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            A removal in {{ $labels.cluster }} is blocked by {{ $labels.reason }}, and waiting will not help.
            Run kubectl offramp why cluster/{{ $labels.cluster }}
      - alert: OfframpMaintenanceNeedsAction
        expr: sum by (cluster, reason) (offramp_blocked_maintenances{waiting_can_help="false", reason!~"Paused|Held"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            A NodeMaintenance in {{ or $labels.cluster "offramp's own cluster" }} is blocked by {{ $labels.reason }}, and waiting
            will not help. Run kubectl offramp why
      - alert: OfframpHoldForgotten
        expr: sum by (cluster) (offramp_blocked_removals{reason="Held"}) > 0
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: A Machine of {{ $labels.cluster }} has been on hold for a day. Run kubectl offramp why cluster/{{ $labels.cluster }}
      - alert: OfframpRemovalStuck
        expr: max by (cluster) (offramp_oldest_removal_seconds and on (instance) offramp_leader == 1) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A Machine of {{ $labels.cluster }} has been leaving for over an hour.
            Run kubectl offramp why cluster/{{ $labels.cluster }}
      - alert: OfframpOrchestratorAbsent
        expr: absent(offramp_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No orchestrator leads, so offramp's hooks hold deletions. Restore it. Run kubectl offramp status
      - alert: OfframpFellBack
        expr: sum by (cluster) (increase(offramp_steps_total{outcome="FellBack"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            offramp left a drain in {{ $labels.cluster }} to Cluster API.
            Run kubectl offramp history cluster/{{ $labels.cluster }}
