<?xml version="1.0"?>
<!--
  Under the Fair Scheduler, merge into its allocation file on the ResourceManagers. Replace
  "default" with each queue that the scheduler names as a yarn_queue.
-->
<allocations>
  <!-- The default shares by memory alone. A queue's parents need this policy too. -->
  <defaultQueueSchedulingPolicy>drf</defaultQueueSchedulingPolicy>

  <queue name="default">
    <!-- Each job has a master. -->
    <maxAMShare>0.5</maxAMShare>
    <!-- YARN's preemption leaves a job no time to save, unlike the scheduler's own. -->
    <allowPreemptionFrom>false</allowPreemptionFrom>
  </queue>
</allocations>
