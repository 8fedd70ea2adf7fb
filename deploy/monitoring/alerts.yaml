# Name this file under `rule_files`, and scrape every scheduler with `job_name: yarn-gpu`.
# docs/operating.md lists the metrics. The thresholds are starting points.
groups:
  - name: yarn-gpu
    rules:
      - alert: YarnGpuSchedulerDown
        # While another scheduler of the same database answers, the next two alerts apply instead.
        expr: >-
          (up{job="yarn-gpu"} == 0 unless ignoring (instance) yarn_gpu_database_up)
          or absent(up{job="yarn-gpu"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The scheduler does not answer. Jobs run on, but none starts. See its log.

      - alert: YarnGpuNoActiveScheduler
        expr: max without (instance) (yarn_gpu_active) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Only standbys answer. Jobs run on, but none starts. See their logs and PostgreSQL.

      - alert: YarnGpuNoStandby
        expr: yarn_gpu_standbys == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No standby is ready to take over. `yarn-gpu doctor --config FILE` lists them.

      - alert: YarnGpuDatabaseAway
        expr: yarn_gpu_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Scheduler {{ $labels.instance }} cannot reach PostgreSQL. Its log says why.

      - alert: YarnGpuFailingOver
        expr: sum without (instance) (resets(yarn_gpu_active[30m])) >= 4
        labels: {severity: warning}
        annotations:
          summary: The active scheduler keeps losing its lease. See the logs, and PostgreSQL's.

      - alert: YarnGpuSettingsDiffer
        expr: yarn_gpu_differing_settings > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A failover would change some settings. `yarn-gpu doctor --config FILE` names them.

      - alert: YarnGpuSchedulerRestarting
        expr: changes(process_start_time_seconds{job="yarn-gpu"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The scheduler keeps restarting. See its log, and the disk of its state folder.

      - alert: YarnGpuNothingCanStart
        expr: yarn_gpu_blocked == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The scheduler cannot use YARN or the job folders. `yarn-gpu why JOB` says which.

      - alert: YarnGpuNodeTrouble
        expr: yarn_gpu_node_state{state=~"DOWN|AVOIDED|DEGRADED"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} is {{ $labels.state }}. `yarn-gpu nodes` says why.

      - alert: YarnGpuLongWait
        expr: yarn_gpu_longest_wait_seconds > 12 * 3600
        labels: {severity: warning}
        annotations:
          summary: A job in {{ $labels.queue }} has waited over 12 hours. Ask `yarn-gpu why JOB`.

      - alert: YarnGpuIdleGpus
        expr: yarn_gpu_busy_gpus / yarn_gpu_measured_gpus < 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The GPUs that {{ $labels.queue }} holds are under 10% busy. See its jobs' status.

      - alert: YarnGpuStartsFailing
        expr: >-
          sum by (instance, queue)
          (increase(yarn_gpu_failed_starts_total{reason!~"CANCELLED|SUSPENDED|PREEMPTED|DRAINED|RESIZED|LAUNCH_FAILED"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Gangs in {{ $labels.queue }} keep failing to start. Run `yarn-gpu doctor`.

      - alert: YarnGpuWorkLost
        expr: >-
          sum by (instance)
          (increase(yarn_gpu_lost_gpu_seconds_total{reason=~"NODE_LOST|MASTER_LOST|STORAGE_LOST|YARN_PREEMPTED|PREEMPTED|DRAINED|RESIZED"}[6h]))
          > 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: Faults and stops cost over 24 GPU-hours in 6 hours. The dashboard shows which.

      - alert: YarnGpuUnknownApplications
        expr: yarn_gpu_unknown_applications > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Applications are running that the journal lacks. The scheduler's log names them.

      - alert: YarnGpuReloadFailed
        expr: yarn_gpu_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The configuration file was refused, and a restart would fail. See the log.

      - alert: YarnGpuPruningFails
        expr: yarn_gpu_pruning_failed == 1
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: Old jobs' folders cannot be removed. The scheduler's log names them.
