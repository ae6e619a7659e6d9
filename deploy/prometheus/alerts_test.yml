# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a shard that stays down, and not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="gradpool",instance="a"}', values: 1 0x9}
      - {series: 'up{job="gradpool",instance="b"}', values: 1 1 1 1 1 0 1x4}
      - {series: 'up{job="other",instance="c"}', values: 0x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: GradpoolDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gradpool, instance: a}
            exp_annotations: {summary: "a does not answer, and no step ends without every shard."}

  - name: a warning that lasts, and not one of a cluster that is starting
    interval: 1m
    input_series:
      - {series: 'gradpool_warnings{instance="a"}', values: 1x6}
      - {series: 'gradpool_warnings{instance="b"}', values: 0x4 1 1}
    alert_rule_test:
      - eval_time: 6m
        alertname: GradpoolInTrouble
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a has a warning, which gradpool status shows."}

  - name: a model that waits, and not one that runs, is finished or is new
    interval: 1m
    input_series:
      - {series: 'gradpool_model_step{model="stuck"}', values: 41x20}
      - {series: 'gradpool_model_gradients{model="stuck"}', values: 2x20}
      - {series: 'gradpool_model_step{model="runs"}', values: 0+5x20}
      - {series: 'gradpool_model_workers{model="runs"}', values: 4x20}
      - {series: 'gradpool_model_step{model="finished"}', values: 100x20}
      - {series: 'gradpool_model_gradients{model="finished"}', values: 0x20}
      - {series: 'gradpool_model_workers{model="finished"}', values: 0x20}
      - {series: 'gradpool_model_step{model="new"}', values: _x15 0x5}
      - {series: 'gradpool_model_workers{model="new"}', values: _x15 1x5}
    alert_rule_test:
      - eval_time: 20m
        alertname: GradpoolStepStuck
        exp_alerts:
          - exp_labels: {severity: critical, model: stuck}
            exp_annotations:
              summary: "Model stuck has taken no step for 10 minutes; gradpool status says why."

  - name: a worker that is mostly stale, and not one that sometimes is
    interval: 1m
    input_series:
      - {series: 'gradpool_worker_stale_pushes_total{model="m",worker="slow"}', values: 0+9x20}
      - {series: 'gradpool_worker_accepted_pushes_total{model="m",worker="slow"}', values: 0+1x20}
      - {series: 'gradpool_worker_holds_lease{model="m",worker="slow"}', values: 1x20}
      - {series: 'gradpool_worker_stale_pushes_total{model="m",worker="fast"}', values: 0+1x20}
      - {series: 'gradpool_worker_accepted_pushes_total{model="m",worker="fast"}', values: 0+9x20}
      - {series: 'gradpool_worker_holds_lease{model="m",worker="fast"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: GradpoolWorkerStarved
        exp_alerts:
          - exp_labels: {severity: warning, model: m, worker: slow}
            exp_annotations: {summary: "Most pushes of worker slow to model m are stale."}

  - name: memory beyond nine tenths
    interval: 1m
    input_series:
      - {series: 'gradpool_memory_stored_bytes{instance="a"}', values: 95x10}
      - {series: 'gradpool_memory_limit_bytes{instance="a"}', values: 100x10}
      - {series: 'gradpool_memory_stored_bytes{instance="b"}', values: 89x10}
      - {series: 'gradpool_memory_limit_bytes{instance="b"}', values: 100x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: GradpoolMemoryNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a stores 95% of its --max-memory."}

  - name: a failed checkpoint, until it is long past
    interval: 1m
    input_series:
      - {series: 'gradpool_checkpoint_failures_total{instance="a"}', values: 0 0 1x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: GradpoolCheckpointsFail
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a could not write a checkpoint; its log says why."}
      - eval_time: 30m
        alertname: GradpoolCheckpointsFail

  - name: steps that stay unsaved, and not a model that is saved or idle
    interval: 1m
    input_series:
      - {series: 'gradpool_model_step{model="unsaved"}', values: 0+10x40}
      - {series: 'gradpool_model_saved_step{model="unsaved"}', values: 0x40}
      - {series: 'gradpool_model_step{model="saved"}', values: 10+10x40}
      - {series: 'gradpool_model_saved_step{model="saved"}', values: 0+10x40}
      - {series: 'gradpool_model_step{model="idle"}', values: 7x40}
      - {series: 'gradpool_model_saved_step{model="idle"}', values: 7x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: GradpoolProgressUnsaved
        exp_alerts:
          - exp_labels: {severity: warning, model: unsaved}
            exp_annotations:
              summary: "Model unsaved has steps from 30 minutes ago that are in no checkpoint."

  - name: a worker with a bad push and a model that diverges, and not those that are well
    interval: 1m
    input_series:
      - {series: 'gradpool_worker_outlying_pushes_total{model="m", worker="bad"}', values: 0 0 1x8}
      - {series: 'gradpool_worker_outlying_pushes_total{model="m", worker="good"}', values: 0x10}
      - {series: 'gradpool_worker_overflowing_pushes_total{model="m", worker="new"}', values: _ _ 1x8}
      - {series: 'gradpool_model_diverging{model="m"}', values: 0 0 1x8}
      - {series: 'gradpool_model_diverging{model="well"}', values: 0x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: GradpoolBadPushes
        exp_alerts:
          - exp_labels: {severity: warning, model: m, worker: bad}
            exp_annotations: {summary: "Worker bad has pushed huge gradients to model m."}
          - exp_labels: {severity: warning, model: m, worker: new}
            exp_annotations: {summary: "Worker new has pushed huge gradients to model m."}
      - eval_time: 5m
        alertname: GradpoolDiverging
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations: {summary: "Model m seems to diverge; gradpool restore takes it back."}
