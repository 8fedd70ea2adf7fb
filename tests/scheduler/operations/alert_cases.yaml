# For `promtool test rules`. Each alert is silent at one time, and fires for one subject at the next.
rule_files: [../../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: SchedulerDown
    interval: 1m
    input_series:
      - {series: 'up{job="yarn-gpu"}', values: 1 0 1 0x9}
    promql_expr_test:
      - expr: &SchedulerDown count(ALERTS{alertname="YarnGpuSchedulerDown", alertstate="firing"})
        eval_time: 4m
      - {expr: *SchedulerDown, eval_time: 5m, exp_samples: [{labels: '{}', value: 1}]}
  - name: NoActiveScheduler
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_active{job="yarn-gpu", instance="a"}', values: 1x3 0x9}
      - {series: 'yarn_gpu_active{job="yarn-gpu", instance="b"}', values: 0x12}
    promql_expr_test:
      - expr: &NoActiveScheduler count(ALERTS{alertname="YarnGpuNoActiveScheduler", alertstate="firing"})
        eval_time: 4m
      - {expr: *NoActiveScheduler, eval_time: 5m, exp_samples: [{labels: '{}', value: 1}]}
  - name: NoStandby
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_standbys', values: 1 0x20}
    promql_expr_test:
      - expr: &NoStandby count(ALERTS{alertname="YarnGpuNoStandby", alertstate="firing"})
        eval_time: 10m
      - {expr: *NoStandby, eval_time: 11m, exp_samples: [{labels: '{}', value: 1}]}
  - name: DatabaseAway
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_database_up{job="yarn-gpu", instance="a"}', values: 1 0 1 0x9}
      - {series: 'yarn_gpu_database_up{job="yarn-gpu", instance="b"}', values: 1x12}
    promql_expr_test:
      - expr: &DatabaseAway count(ALERTS{alertname="YarnGpuDatabaseAway", alertstate="firing"})
        eval_time: 3m
      - {expr: *DatabaseAway, eval_time: 4m, exp_samples: [{labels: '{}', value: 1}]}
  - name: FailingOver
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_active{job="yarn-gpu", instance="a"}', values: 1 0 1 0 1}
      - {series: 'yarn_gpu_active{job="yarn-gpu", instance="b"}', values: 0 1 0 1 0}
    promql_expr_test:
      - expr: &FailingOver count(ALERTS{alertname="YarnGpuFailingOver", alertstate="firing"})
        eval_time: 3m
      - {expr: *FailingOver, eval_time: 4m, exp_samples: [{labels: '{}', value: 1}]}
  - name: SettingsDiffer
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_differing_settings', values: 2x70}
    promql_expr_test:
      - expr: &SettingsDiffer count(ALERTS{alertname="YarnGpuSettingsDiffer", alertstate="firing"})
        eval_time: 59m
      - {expr: *SettingsDiffer, eval_time: 60m, exp_samples: [{labels: '{}', value: 1}]}
  - name: A standby sets off no alert, and one that is down sets off only its own
    interval: 1m
    input_series:
      - {series: 'up{job="yarn-gpu", instance="a"}', values: 1x60}
      - {series: 'yarn_gpu_active{job="yarn-gpu", instance="a"}', values: 1x60}
      - {series: 'yarn_gpu_database_up{job="yarn-gpu", instance="a"}', values: 1x60}
      - {series: 'yarn_gpu_standbys{job="yarn-gpu", instance="a"}', values: 1x29 0x30}
      - {series: 'up{job="yarn-gpu", instance="b"}', values: 1x29 0x30}
      - {series: 'yarn_gpu_active{job="yarn-gpu", instance="b"}', values: 0x29 stale}
      - {series: 'yarn_gpu_database_up{job="yarn-gpu", instance="b"}', values: 1x29 stale}
    promql_expr_test:
      - expr: &Any count by (alertname) (ALERTS)
        eval_time: 29m
      - {expr: *Any, eval_time: 60m, exp_samples: [{labels: '{alertname="YarnGpuNoStandby"}', value: 1}]}
  - name: SchedulerRestarting
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="yarn-gpu"}', values: 1 2 3 3 4}
    promql_expr_test:
      - expr: &SchedulerRestarting count(ALERTS{alertname="YarnGpuSchedulerRestarting", alertstate="firing"})
        eval_time: 3m
      - {expr: *SchedulerRestarting, eval_time: 4m, exp_samples: [{labels: '{}', value: 1}]}
  - name: NothingCanStart
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_blocked', values: 1 1 0 1x9}
    promql_expr_test:
      - expr: &NothingCanStart count(ALERTS{alertname="YarnGpuNothingCanStart", alertstate="firing"})
        eval_time: 7m
      - {expr: *NothingCanStart, eval_time: 8m, exp_samples: [{labels: '{}', value: 1}]}
  - name: NodeTrouble
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_node_state{node="n1", state="DRAINED"}', values: 1x9}
      - {series: 'yarn_gpu_node_state{node="n2", state="DOWN"}', values: 1x9}
    promql_expr_test:
      - expr: &NodeTrouble count by (node) (ALERTS{alertname="YarnGpuNodeTrouble", alertstate="firing"})
        eval_time: 4m
      - {expr: *NodeTrouble, eval_time: 5m, exp_samples: [{labels: '{node="n2"}', value: 1}]}
  - name: LongWait
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_longest_wait_seconds{queue="a"}', values: 43000+60x9}
    promql_expr_test:
      - expr: &LongWait count by (queue) (ALERTS{alertname="YarnGpuLongWait", alertstate="firing"})
        eval_time: 3m
      - {expr: *LongWait, eval_time: 4m, exp_samples: [{labels: '{queue="a"}', value: 1}]}
  - name: IdleGpus
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_busy_gpus{queue="idle"}', values: 0.1x70}
      - {series: 'yarn_gpu_measured_gpus{queue="idle"}', values: 8x70}
      - {series: 'yarn_gpu_busy_gpus{queue="busy"}', values: 7x70}
      - {series: 'yarn_gpu_measured_gpus{queue="busy"}', values: 8x70}
      - {series: 'yarn_gpu_measured_gpus{queue="unmeasured"}', values: 0x70}
    promql_expr_test:
      - expr: &IdleGpus count by (queue) (ALERTS{alertname="YarnGpuIdleGpus", alertstate="firing"})
        eval_time: 59m
      - {expr: *IdleGpus, eval_time: 60m, exp_samples: [{labels: '{queue="idle"}', value: 1}]}
  - name: StartsFailing
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_failed_starts_total{queue="a", reason="NOT_GRANTED"}', values: 0+1x9}
      - {series: 'yarn_gpu_failed_starts_total{queue="b", reason="CANCELLED"}', values: 0+9x9}
    promql_expr_test:
      - expr: &StartsFailing count by (queue) (ALERTS{alertname="YarnGpuStartsFailing", alertstate="firing"})
        eval_time: 4m
      - {expr: *StartsFailing, eval_time: 7m, exp_samples: [{labels: '{queue="a"}', value: 1}]}
  - name: WorkLost
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_lost_gpu_seconds_total{reason="NODE_LOST"}', values: 0x5 90000x5}
      - {series: 'yarn_gpu_lost_gpu_seconds_total{reason="CANCELLED"}', values: 0+90000x9}
    promql_expr_test:
      - expr: &WorkLost count(ALERTS{alertname="YarnGpuWorkLost", alertstate="firing"})
        eval_time: 5m
      - {expr: *WorkLost, eval_time: 7m, exp_samples: [{labels: '{}', value: 1}]}
  - name: UnknownApplications
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_unknown_applications', values: 0 2x9}
    promql_expr_test:
      - expr: &UnknownApplications count(ALERTS{alertname="YarnGpuUnknownApplications", alertstate="firing"})
        eval_time: 5m
      - {expr: *UnknownApplications, eval_time: 6m, exp_samples: [{labels: '{}', value: 1}]}
  - name: ReloadFailed
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_reload_failed', values: 0 0 1}
    promql_expr_test:
      - expr: &ReloadFailed count(ALERTS{alertname="YarnGpuReloadFailed", alertstate="firing"})
        eval_time: 1m
      - {expr: *ReloadFailed, eval_time: 2m, exp_samples: [{labels: '{}', value: 1}]}
  - name: PruningFails
    interval: 1m
    input_series:
      - {series: 'yarn_gpu_pruning_failed', values: 1x200}
    promql_expr_test:
      - expr: &PruningFails count(ALERTS{alertname="YarnGpuPruningFails", alertstate="firing"})
        eval_time: 179m
      - {expr: *PruningFails, eval_time: 180m, exp_samples: [{labels: '{}', value: 1}]}
