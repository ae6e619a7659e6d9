# Alerts for daemons that Prometheus scrapes under the job name "gradpool". With standbys, a
# shard's two targets should differ in no labels but instance and pod, and two clusters in another.
groups:
  - name: gradpool
    rules:
      # Not for one of a pair, while the shard that it last had has a primary.
      - alert: GradpoolDown
        expr: >
          up{job="gradpool"} == 0
          unless on (job, instance) (
            (last_over_time(gradpool_build_info[1d])
              and on (job, instance) last_over_time(gradpool_primary[1d]))
            and ignoring (instance, pod, version)
            (gradpool_build_info and on (job, instance) gradpool_primary == 1))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, and no step ends without every shard."

      # Make the time longer than a new standby takes to catch up.
      - alert: GradpoolNoStandby
        expr: gradpool_standby_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no standby that is ready, so its loss would lose steps."

      - alert: GradpoolInTrouble
        expr: gradpool_warnings > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a warning, which gradpool status shows."

      # A model with no gradient in and no lease holder is finished or idle, which is no fault.
      - alert: GradpoolStepStuck
        expr: >
          changes(gradpool_model_step[10m]) == 0
          and (gradpool_model_gradients > 0 or gradpool_model_workers > 0)
          and gradpool_model_step offset 10m
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} has taken no step for 10 minutes; gradpool status says why."

      - alert: GradpoolWorkerStarved
        expr: >
          increase(gradpool_worker_stale_pushes_total[10m])
          > increase(gradpool_worker_accepted_pushes_total[10m])
          and gradpool_worker_holds_lease == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most pushes of worker {{ $labels.worker }} to model {{ $labels.model }} are stale."

      # A worker whose first push is bad has no series that increases. After a failover the counts go
      # on at another instance, with a gap between the two.
      - alert: GradpoolBadPushes
        expr: >
          increase(gradpool_worker_outlying_pushes_total[15m]) > 0
          or increase(gradpool_worker_overflowing_pushes_total[15m]) > 0
          or (gradpool_worker_outlying_pushes_total > 0
              unless gradpool_worker_outlying_pushes_total offset 15m
              unless ignoring (instance, pod)
                max without (instance, pod) (gradpool_worker_outlying_pushes_total)
                == max without (instance, pod)
                  (last_over_time(gradpool_worker_outlying_pushes_total[5m] offset 15m)))
          or (gradpool_worker_overflowing_pushes_total > 0
              unless gradpool_worker_overflowing_pushes_total offset 15m
              unless ignoring (instance, pod)
                max without (instance, pod) (gradpool_worker_overflowing_pushes_total)
                == max without (instance, pod)
                  (last_over_time(gradpool_worker_overflowing_pushes_total[5m] offset 15m)))
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} has pushed huge gradients to model {{ $labels.model }}."

      - alert: GradpoolDiverging
        expr: gradpool_model_diverging == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} seems to diverge; gradpool restore takes it back."

      - alert: GradpoolMemoryNearlyFull
        expr: gradpool_memory_stored_bytes / gradpool_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stores {{ $value | humanizePercentage }} of its --max-memory."

      - alert: GradpoolCheckpointsFail
        expr: increase(gradpool_checkpoint_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not write a checkpoint; its log says why."

      # Make the window longer than --checkpoint-every.
      - alert: GradpoolProgressUnsaved
        expr: >
          changes(gradpool_model_saved_step[30m]) == 0
          and gradpool_model_step offset 30m > gradpool_model_saved_step
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} has steps from 30 minutes ago that are in no checkpoint."
