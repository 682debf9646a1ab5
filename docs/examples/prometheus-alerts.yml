# Alert rules for a Prometheus job named tellwhy that scrapes the inspector's /metrics.
# Every inspector on one store reports the same values, so the rules take their max, not their sum.
# No rule watches dark accounts: among thousands, some always are. Send those events to a sink.
groups:
  - name: tellwhy
    rules:
      - alert: TellwhyBlind
        expr: (max(tellwhy_store_up{job="tellwhy"}) or vector(0)) == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: No inspector can be scraped or can use the store, so the other alerts may not fire.

      # The model is left out, so that an incident that widens stays one alert.
      # The range keeps it firing through a missed scrape.
      - alert: TellwhyIncident
        expr: max by (connection) (max_over_time(tellwhy_open_incidents{kind!="slow"}[2m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Calls to {{ $labels.connection }} fail more than usual. Run: tellwhy incidents"

      - alert: TellwhySlow
        expr: max by (connection) (max_over_time(tellwhy_open_incidents{kind="slow"}[2m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.connection }} is much slower than usual. Run: tellwhy incidents"

      # A dead key or an unpaid bill, also when it hits one account or a backup covers for it.
      - alert: TellwhyCallsFailOnOurSide
        expr: |
          max by (connection) (increase(tellwhy_calls_total{fault="operator"}[15m])) > 0
          unless max by (connection) (max_over_time(tellwhy_open_incidents[20m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.connection }} fail for a reason that is yours to fix. Run: tellwhy failures"

      # Trouble that is no provider's, such as a crash or a full gateway.
      - alert: TellwhyManyRequestsFail
        expr: |
          sum(max by (code) (rate(tellwhy_requests_total{code="upstream_unavailable"}[5m])))
          / sum(max by (code) (rate(tellwhy_requests_total[5m]))) > 0.05
          unless max(max_over_time(tellwhy_open_incidents{kind!="slow"}[10m])) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get upstream_unavailable, and no incident explains it."

      - alert: TellwhySinkStuck
        expr: max by (sink) (tellwhy_sink_backlog_age_seconds) > 600
        labels: { severity: critical }
        annotations:
          summary: "Events have waited over ten minutes for sink {{ $labels.sink }}. Run: tellwhy sinks"

      - alert: TellwhyStoreFull
        expr: max(tellwhy_store_full) == 1
        labels: { severity: warning }
        annotations:
          summary: The store has outgrown retention.max_size, or has removed failures early to stay within it.

      - alert: TellwhySpansLate
        expr: max by (service) (tellwhy_ingest_lag_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Spans of {{ $labels.service }} arrive {{ $value | humanizeDuration }} late. Check its clock and its Collector."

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
