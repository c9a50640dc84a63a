# For `promtool test rules`. Each alert must fire for "bad", and for nothing beside it.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="lockstep", instance="bad"}
        values: 1 0x9
      - series: up{job="lockstep", instance="good"}
        values: 1 1 1 1 0 0 1
    alert_rule_test:
      - alertname: LockstepDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: lockstep, instance: bad}
            exp_annotations:
              summary: bad does not answer.

  - interval: 1m
    input_series:
      - series: lockstep_workers_ready{instance="bad"}
        values: 1 0x20
      - series: lockstep_workers_ready{instance="good"}
        values: 1x9 0x3
    alert_rule_test:
      - alertname: LockstepWorkersMissing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: bad has had no ready workers for 10 minutes.

  - interval: 1m
    input_series:
      - series: lockstep_worker_restarts_total{instance="bad"}
        values: 0x15 1x5
      - series: lockstep_worker_restarts_total{instance="good"}
        values: 0 1x20
    alert_rule_test:
      - alertname: LockstepWorkersRestarted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: bad restarted its workers. Its log names the rank and host.

  - interval: 1m
    input_series:
      - series: lockstep_num_requests_running{instance="bad"}
        values: 3x10
      - series: lockstep_steps_total{instance="bad"}
        values: 70x10
      - series: lockstep_num_requests_running{instance="busy"}
        values: 3x10
      - series: lockstep_steps_total{instance="busy"}
        values: 0+70x10
      - series: lockstep_num_requests_running{instance="idle"}
        values: 0x10
      - series: lockstep_steps_total{instance="idle"}
        values: 70x10
    alert_rule_test:
      - alertname: LockstepStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: bad has running requests, but takes no steps.

  - interval: 1m
    input_series:
      - series: lockstep_request_success_total{instance="bad", finished_reason="error"}
        values: 0x3 1x2
      - series: lockstep_request_success_total{instance="good", finished_reason="abort"}
        values: 0+5x5
    alert_rule_test:
      - alertname: LockstepRequestsFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, finished_reason: error}
            exp_annotations:
              summary: Requests on bad ended in an error.

  - interval: 1m
    input_series:
      - series: lockstep_requests_refused_total{instance="bad"}
        values: 0+9x10
      - series: lockstep_requests_refused_total{instance="good"}
        values: 0x8 90x2
    alert_rule_test:
      - alertname: LockstepQueueFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: bad is refusing requests. Add replicas.

  - interval: 1m
    input_series:
      - series: lockstep_num_preemptions_total{instance="bad"}
        values: 0+11x15
      - series: lockstep_request_success_total{instance="bad", finished_reason="stop"}
        values: 0+100x15
      - series: lockstep_num_preemptions_total{instance="good"}
        values: 0+11x15
      - series: lockstep_request_success_total{instance="good", finished_reason="stop"}
        values: 0+100x15
      - series: lockstep_request_success_total{instance="good", finished_reason="length"}
        values: 0+20x15
    alert_rule_test:
      - alertname: LockstepCacheTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: bad preempts more than once for every ten requests.

  - interval: 1m
    input_series:
      - series: lockstep_time_to_first_token_seconds_bucket{instance="bad", le="5"}
        values: 0+94x15
      - series: lockstep_time_to_first_token_seconds_bucket{instance="bad", le="10"}
        values: 0+100x15
      - series: lockstep_time_to_first_token_seconds_bucket{instance="bad", le="+Inf"}
        values: 0+100x15
      - series: lockstep_time_to_first_token_seconds_bucket{instance="good", le="5"}
        values: 0+96x15
      - series: lockstep_time_to_first_token_seconds_bucket{instance="good", le="10"}
        values: 0+100x15
      - series: lockstep_time_to_first_token_seconds_bucket{instance="good", le="+Inf"}
        values: 0+100x15
    alert_rule_test:
      - alertname: LockstepSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: On bad, 5% of requests wait over 5 s for their first token.

  - interval: 1m
    input_series:
      - series: lockstep_info{instance="a", model_name="bad", fingerprint="1"}
        values: 1x35
      - series: lockstep_info{instance="b", model_name="bad", fingerprint="2"}
        values: 1x35
      - series: lockstep_info{instance="c", model_name="good", fingerprint="3"}
        values: 1x35
      - series: lockstep_info{instance="d", model_name="good", fingerprint="3"}
        values: 1x35
    alert_rule_test:
      - alertname: LockstepReplicasDisagree
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations:
              summary: Replicas of bad may give different bits for one request.
