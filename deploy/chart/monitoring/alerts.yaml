groups:
  - name: offramp
    rules:
      - alert: OfframpRemovalNeedsAction
        expr: sum by (reason) (offramp_blocked_removals{waiting_can_help="false", reason!~"Paused|Held|Queued"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A removal is blocked by {{ $labels.reason }}, and waiting will not help. Run kubectl offramp why.
      - alert: OfframpMaintenanceNeedsAction
        expr: sum by (reason) (offramp_blocked_maintenances{waiting_can_help="false", reason!~"Paused|Held"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A NodeMaintenance is blocked by {{ $labels.reason }}, and waiting will not help. Run kubectl offramp why.
      - alert: OfframpHoldForgotten
        expr: sum(offramp_blocked_removals{reason="Held"}) > 0
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: A Machine has been on hold for a day. Run kubectl offramp why.
      - alert: OfframpRemovalStuck
        expr: max(offramp_oldest_removal_seconds and on (instance) offramp_leader == 1) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A Machine has been leaving for over an hour. Run kubectl offramp why.
      - alert: OfframpOrchestratorAbsent
        expr: absent(offramp_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No orchestrator leads, so offramp's hooks hold deletions. Restore it. The log of the CronJob offramp-fall-back says which still wait.
      - alert: OfframpFellBack
        expr: sum(increase(offramp_steps_total{outcome="FellBack"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: offramp left a drain to Cluster API. The Machine's Events say why.
