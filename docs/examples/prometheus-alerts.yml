# Alert rules for a Prometheus job named tellwhy that scrapes the inspector's /metrics.
# Every inspector on one store reports the same values, so the rules take their max, not their sum.
groups:
  - name: tellwhy
    rules:
      - alert: TellwhyBlind
        expr: (max(tellwhy_store_up{job="tellwhy"}) or vector(0)) == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: No inspector can be scraped or can use the store, so the other alerts may not fire.

      - alert: TellwhyConnectionDark
        expr: max by (connection) (tellwhy_connection_dark) == 1
        labels: { severity: critical }
        annotations:
          summary: "Connection {{ $labels.connection }} keeps failing. Run: tellwhy connections"

      - alert: TellwhyAccountsDark
        expr: max(tellwhy_dark_accounts) > 0
        labels: { severity: warning }
        annotations:
          summary: "Dark accounts: {{ $value }}. Run: tellwhy dark"

      - alert: TellwhyManyRequestsFail
        expr: |
          sum(max by (code) (rate(tellwhy_requests_total{code="upstream_unavailable"}[5m])))
          / sum(max by (code) (rate(tellwhy_requests_total[5m]))) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get upstream_unavailable."

      - alert: TellwhyUpstreamKeyRefused
        expr: max by (connection) (increase(tellwhy_failures_total{cause="credential", connection!=""}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Connection {{ $labels.connection }} refuses a key. Run: tellwhy failures"

      - alert: TellwhySinkStuck
        expr: max by (sink) (tellwhy_sink_backlog_age_seconds) > 600
        labels: { severity: critical }
        annotations:
          summary: "Events have waited over ten minutes for sink {{ $labels.sink }}. Run: tellwhy sinks"

      - alert: TellwhyTelemetryLost
        # A series first appears with its first loss, which increase() alone would miss.
        expr: |
          max by (signal, reason) (
            increase(tellwhy_telemetry_dropped_total{reason!="flood"}[10m]) > 0
            or (
              tellwhy_telemetry_dropped_total{reason!="flood"}
              unless tellwhy_telemetry_dropped_total offset 10m
            )
          )
        labels: { severity: warning }
        annotations:
          summary: "Some {{ $labels.signal }} were lost: {{ $labels.reason }}."
