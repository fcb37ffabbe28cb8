# promtool test rules monitoring/rules.test.yml
rule_files: [rules.yml]

tests:
  - name: a healthy pair is quiet, also through a restart, a burst and a few dead letters
    interval: 1m
    input_series:
      - {series: 'up{job="haltwire", instance="a"}', values: 1x10 0 1x30}
      - {series: 'up{job="haltwire", instance="b"}', values: 1x42}
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 1x10 stale 0 1x29}
      - {series: 'haltwire_ready{job="haltwire", instance="b"}', values: 1x11 0 1x29}
      - {series: 'process_start_time_seconds{job="haltwire", instance="a"}', values: 0x10 stale 700x30}
      - {series: 'haltwire_unserved_partitions{job="haltwire", instance="a", stage="task"}', values: 0x11 4 0x29}
      - {series: 'haltwire_lag_records{job="haltwire", instance="a", stage="task"}', values: 0x11 90000x5 0x24}
      - {series: 'haltwire_events_total{job="haltwire", instance="b"}', values: 0+1000x42}
      - {series: 'haltwire_dead_letters_total{job="haltwire", instance="b"}', values: 0+5x42}
      - {series: 'haltwire_receiver_up{job="haltwire", receiver="chat", integration="slack"}', values: 1x5 0x2 1x33}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 40m, exp_samples: []}

  - name: with no worker ready there is one page, and no more
    interval: 1m
    input_series:
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 0x10}
      - {series: 'haltwire_unserved_partitions{job="haltwire", instance="a", stage="task"}', values: 4x10}
    promql_expr_test:
      - expr: &firing count by (alertname, severity, instance, stage) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="HaltwireDown", severity="critical"}', value: 1}]

  - name: workers that have vanished
    interval: 1m
    input_series:
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 1x3 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="HaltwireDown", severity="critical"}', value: 1}]

  - name: one worker that is cut off, or gone, is a warning
    interval: 1m
    input_series:
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 1x10}
      - {series: 'haltwire_ready{job="haltwire", instance="b"}', values: 0x10}
      - {series: 'up{job="haltwire", instance="c"}', values: 0x10}
      - {series: 'haltwire_unserved_partitions{job="haltwire", instance="a", stage="task"}', values: 0x10}
      - {series: 'haltwire_unserved_partitions{job="haltwire", instance="b", stage="task"}', values: 4x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="HaltwireWorkerDown", severity="warning", instance="b"}', value: 1}
          - {labels: '{alertname="HaltwireWorkerDown", severity="warning", instance="c"}', value: 1}

  - name: restarts, unserved partitions, lag that is shared out, and nothing but dead letters
    interval: 1m
    input_series:
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 1x20}
      - {series: 'process_start_time_seconds{job="haltwire", instance="a"}', values: 1x5 2x5 3x5 4x5}
      - {series: 'haltwire_unserved_partitions{job="haltwire", instance="a", stage="fleet"}', values: 1x20}
      - {series: 'haltwire_lag_records{job="haltwire", instance="a", stage="task"}', values: 6000x20}
      - {series: 'haltwire_lag_records{job="haltwire", instance="b", stage="task"}', values: 6000x20}
      - {series: 'haltwire_events_total{job="haltwire", instance="a"}', values: 0x20}
      - {series: 'haltwire_dead_letters_total{job="haltwire", instance="a"}', values: 0+5x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="HaltwireRestarting", severity="warning", instance="a"}', value: 1}
          - {labels: '{alertname="HaltwirePartitionsUnserved", severity="critical", stage="fleet"}', value: 1}
          - {labels: '{alertname="HaltwireFallingBehind", severity="warning", stage="task"}', value: 1}
          - {labels: '{alertname="HaltwireDeadLetters", severity="warning"}', value: 1}

  - name: lost input fires for 15 minutes, also if it precedes a worker's first scrape
    interval: 1m
    input_series:
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 1x70}
      - {series: 'haltwire_alerts_total{job="haltwire", instance="a", alertname="input_lost"}', values: 0x9 1x60}
      - {series: 'haltwire_alerts_total{job="haltwire", instance="b", alertname="input_lost"}', values: _x40 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples: &input_lost [{labels: '{alertname="HaltwireInputLost", severity="warning"}', value: 1}]
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - {expr: *firing, eval_time: 42m, exp_samples: *input_lost}
      - {expr: *firing, eval_time: 65m, exp_samples: []}

  - name: a failing receiver is named once, whichever workers report it
    interval: 1m
    input_series:
      - {series: 'haltwire_receiver_up{job="haltwire", instance="a", receiver="chat", integration="slack"}', values: 0x9}
      - {series: 'haltwire_receiver_up{job="haltwire", instance="b", receiver="chat", integration="slack"}', values: 0x9}
    alert_rule_test:
      - alertname: HaltwireReceiverFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: haltwire, receiver: chat, integration: slack, severity: critical}
            exp_annotations:
              summary: The receiver chat (slack) is not accepting messages.
              description: Run `haltwire check --send chat`.

  - name: failing ingestion fires only if it lasts
    interval: 1m
    input_series:
      - {series: 'haltwire_ready{job="haltwire", instance="a"}', values: 1x60}
      - {series: 'haltwire_http_records_total{job="haltwire", instance="a", path="grpc:traces", result="unavailable"}', values: 0 9x29 18+9x29}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 50m
        exp_samples: [{labels: '{alertname="HaltwireIngestFailing", severity="critical"}', value: 1}]
