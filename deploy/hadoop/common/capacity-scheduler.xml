<?xml version="1.0"?>
<!--
  Under the Capacity Scheduler, merge into capacity-scheduler.xml on the ResourceManagers.
  Replace root.default with each queue that the scheduler names as a yarn_queue.
-->
<configuration>
  <!-- The default counts only memory, and with it a ResourceManager that knows of GPUs does
       not start. -->
  <property>
    <name>yarn.scheduler.capacity.resource-calculator</name>
    <value>org.apache.hadoop.yarn.util.resource.DominantResourceCalculator</value>
  </property>

  <!-- Each job has a master. At the default, 0.1, small jobs can wait beside idle GPUs. -->
  <property>
    <name>yarn.scheduler.capacity.root.default.maximum-am-resource-percent</name>
    <value>0.5</value>
  </property>

  <!-- At the default, 1, a user never gets more than the queue's guaranteed share. Limit users
       with the scheduler's max_gpus_per_user instead. -->
  <property>
    <name>yarn.scheduler.capacity.root.default.user-limit-factor</name>
    <value>100</value>
  </property>

  <!-- YARN's preemption leaves a job no time to save, unlike the scheduler's own. -->
  <property>
    <name>yarn.scheduler.capacity.root.default.disable_preemption</name>
    <value>true</value>
  </property>
</configuration>
