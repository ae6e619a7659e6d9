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

  - name: a primary that stays alone, and not one whose standby is soon ready, nor a deposed one
    interval: 1m
    input_series:
      - {series: 'gradpool_standby_ready{instance="alone"}', values: 1 0x9}
      - {series: 'gradpool_standby_ready{instance="paired"}', values: 1x10}
      - {series: 'gradpool_standby_ready{instance="promoted"}', values: _x4 0 0 0 0 1 1 1}
      - {series: 'gradpool_standby_ready{instance="deposed"}', values: 1 0 0 0 stale}
    alert_rule_test:
      - eval_time: 5m
        alertname: GradpoolNoStandby
      - eval_time: 7m
        alertname: GradpoolNoStandby
        exp_alerts: &alone
          - exp_labels: {severity: warning, instance: alone}
            exp_annotations:
              summary: "alone has no standby that is ready, so its loss would lose steps."
      - eval_time: 10m
        alertname: GradpoolNoStandby
        exp_alerts: *alone

  - name: both daemons of a shard down, and not one whose partner serves
    interval: 1m
    input_series:
      # b takes over from a, and is of another release.
      - {series: 'up{job="gradpool",instance="a",pod="a"}', values: 1 0x19}
      - series: 'gradpool_build_info{job="gradpool",instance="a",pod="a",shard="0",version="1"}'
        values: 1 stale
      - {series: 'gradpool_primary{job="gradpool",instance="a",pod="a"}', values: 1 stale}
      - {series: 'up{job="gradpool",instance="b",pod="b"}', values: 1x20}
      - series: 'gradpool_build_info{job="gradpool",instance="b",pod="b",shard="0",version="2"}'
        values: 1x20
      - {series: 'gradpool_primary{job="gradpool",instance="b",pod="b"}', values: 0 1x19}
      # d is lost before it can take over from c.
      - {series: 'up{job="gradpool",instance="c"}', values: 1 0x19}
      - series: 'gradpool_build_info{job="gradpool",instance="c",shard="1",version="1"}'
        values: 1 stale
      - {series: 'gradpool_primary{job="gradpool",instance="c"}', values: 1 stale}
      - {series: 'up{job="gradpool",instance="d"}', values: 1 0x19}
      - series: 'gradpool_build_info{job="gradpool",instance="d",shard="1",version="1"}'
        values: 1 stale
      - {series: 'gradpool_primary{job="gradpool",instance="d"}', values: 0 stale}
      # f answers, and does not take over from e.
      - {series: 'up{job="gradpool",instance="e"}', values: 1 0x19}
      - series: 'gradpool_build_info{job="gradpool",instance="e",shard="2",version="1"}'
        values: 1 stale
      - {series: 'gradpool_primary{job="gradpool",instance="e"}', values: 1 stale}
      - {series: 'up{job="gradpool",instance="f"}', values: 1x20}
      - series: 'gradpool_build_info{job="gradpool",instance="f",shard="2",version="1"}'
        values: 1x20
      - {series: 'gradpool_primary{job="gradpool",instance="f"}', values: 0x20}
      # Shard 0 of a job without standbys, and of another cluster.
      - {series: 'up{job="gradpool",instance="g"}', values: 1 0x19}
      - series: 'gradpool_build_info{job="gradpool",instance="g",shard="0",version="1"}'
        values: 1 stale
      - {series: 'up{job="gradpool",instance="h",cluster="x"}', values: 1 0x19}
      - series: 'gradpool_build_info{job="gradpool",instance="h",cluster="x",shard="0",version="1"}'
        values: 1 stale
      - {series: 'gradpool_primary{job="gradpool",instance="h",cluster="x"}', values: 1 stale}
    alert_rule_test:
      - eval_time: 20m
        alertname: GradpoolDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gradpool, instance: c}
            exp_annotations: {summary: "c does not answer, and no step ends without every shard."}
          - exp_labels: {severity: critical, job: gradpool, instance: d}
            exp_annotations: {summary: "d does not answer, and no step ends without every shard."}
          - exp_labels: {severity: critical, job: gradpool, instance: e}
            exp_annotations: {summary: "e does not answer, and no step ends without every shard."}
          - exp_labels: {severity: critical, job: gradpool, instance: g}
            exp_annotations: {summary: "g does not answer, and no step ends without every shard."}
          - exp_labels: {severity: critical, job: gradpool, instance: h, cluster: x}
            exp_annotations: {summary: "h does not answer, and no step ends without every shard."}

  - name: a failover and its return, which bring no old bad push back and hide no new one
    interval: 1m
    input_series:
      - series: 'gradpool_worker_outlying_pushes_total{instance="a",model="m",worker="old"}'
        values: 2x39 stale _x34 2x5
      - series: 'gradpool_worker_outlying_pushes_total{instance="b",model="m",worker="old"}'
        values: _x42 2x32 stale
      - series: 'gradpool_worker_overflowing_pushes_total{instance="a",model="m",worker="old"}'
        values: 1x39 stale _x34 1x5
      - series: 'gradpool_worker_overflowing_pushes_total{instance="b",model="m",worker="old"}'
        values: _x42 1x32 stale
      - series: 'gradpool_worker_outlying_pushes_total{instance="a",model="m",worker="new"}'
        values: 2x39 stale
      - series: 'gradpool_worker_outlying_pushes_total{instance="b",model="m",worker="new"}'
        values: _x42 3x32 stale
      - series: 'gradpool_model_step{instance="a",model="m"}'
        values: 0+10x39 stale _x34 750+10x5
      - series: 'gradpool_model_step{instance="b",model="m"}'
        values: _x42 420+10x32 stale
      - series: 'gradpool_model_saved_step{instance="a",model="m"}'
        values: 0+10x39 stale _x34 0 760+10x4
      - series: 'gradpool_model_saved_step{instance="b",model="m"}'
        values: _x42 0 430+10x31 stale
      - series: 'gradpool_model_workers{instance="a",model="m"}'
        values: 3x39 stale _x34 3x5
      - series: 'gradpool_model_workers{instance="b",model="m"}'
        values: _x42 3x32 stale
    alert_rule_test:
      - eval_time: 45m
        alertname: GradpoolBadPushes
        exp_alerts: &new
          - exp_labels: {severity: warning, instance: b, model: m, worker: new}
            exp_annotations: {summary: "Worker new has pushed huge gradients to model m."}
      - {eval_time: 56m, alertname: GradpoolBadPushes, exp_alerts: *new}
      - {eval_time: 60m, alertname: GradpoolBadPushes}
      - {eval_time: 76m, alertname: GradpoolBadPushes}
      - {eval_time: 43m, alertname: GradpoolStepStuck}
      - {eval_time: 51m, alertname: GradpoolStepStuck}
      - {eval_time: 76m, alertname: GradpoolStepStuck}
      - {eval_time: 42m, alertname: GradpoolProgressUnsaved}
      - {eval_time: 69m, alertname: GradpoolProgressUnsaved}
      - {eval_time: 75m, alertname: GradpoolProgressUnsaved}
