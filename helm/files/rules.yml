# Alerts about haltwire itself. Send them by a route that does not pass through haltwire.
# monitoring/rules.yml links here, since a chart can read only its own files.
# Every selector names the job, which the chart replaces with its release's.
groups:
  - name: haltwire
    rules:
      - alert: HaltwireDown
        expr: max by (job, namespace) (haltwire_ready{job="haltwire"}) == 0 or absent(haltwire_ready{job="haltwire"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No haltwire worker is ready, so nothing watches agents or enforces budgets.
          description: Read the workers' logs, and run `haltwire check --kafka`.

      - alert: HaltwireWorkerDown
        expr: |
          (up{job="haltwire"} == 0 or haltwire_ready{job="haltwire"} == 0)
            and on (job, namespace) haltwire_ready{job="haltwire"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.instance }} is down or not ready, while others are.
          description: Its /healthz and its log say why.

      - alert: HaltwireRestarting
        expr: changes(process_start_time_seconds{job="haltwire"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.instance }} keeps restarting.
          description: Read the end of its previous log, and compare its memory with its limit.

      - alert: HaltwirePartitionsUnserved
        # The minimum, since a worker that is disconnected from Kafka receives no progress records.
        expr: |
          min by (job, namespace, stage) (haltwire_unserved_partitions{job="haltwire"}) > 0
            and on (job, namespace) haltwire_ready{job="haltwire"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some partitions of the {{ $labels.stage }} stage have no worker.
          description: Run `haltwire status` and `haltwire check --kafka`.

      - alert: HaltwireInputLost
        # A warning, since haltwire pages `input_lost` itself. The second term finds a loss before a worker's first scrape.
        expr: |
          count by (job, namespace) (
            increase(haltwire_alerts_total{job="haltwire", alertname="input_lost"}[15m]) > 0
              or (
                haltwire_alerts_total{job="haltwire", alertname="input_lost"} > 0
                  unless last_over_time(haltwire_alerts_total{job="haltwire", alertname="input_lost"}[1h] offset 15m)
              )
          )
        labels: {severity: warning}
        annotations:
          summary: haltwire has lost input or cannot read it, so spend may be incomplete.
          description: Run `haltwire status --alerts alertname=input_lost`.

      - alert: HaltwireFallingBehind
        expr: sum by (job, namespace, stage) (haltwire_lag_records{job="haltwire"}) > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} stage is {{ $value | humanize }} records behind, so alerts and halts are late.
          description: Add workers, up to one for each partition of the input.

      - alert: HaltwireReceiverFailing
        expr: max by (job, namespace, receiver, integration) (haltwire_receiver_up{job="haltwire"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The receiver {{ $labels.receiver }} ({{ $labels.integration }}) is not accepting messages.
          description: Run `haltwire check --send {{ $labels.receiver }}`.

      - alert: HaltwireIngestFailing
        expr: sum by (job, namespace) (rate(haltwire_http_records_total{job="haltwire", result="unavailable"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Workers cannot write the events and spans that they receive to Kafka, so those agents are not watched.
          description: Run `haltwire check --kafka`.

      - alert: HaltwireDeadLetters
        expr: |
          sum by (job, namespace) (rate(haltwire_dead_letters_total{job="haltwire"}[10m]))
            > 0.01 * sum by (job, namespace) (rate(haltwire_events_total{job="haltwire"}[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Agents send more than one unreadable record for every hundred events.
          description: The dead-letter topic gives the reason for each.
