<?xml version="1.0"?>
<!--
  Merge into yarn-site.xml on the ResourceManagers, the nodes and the scheduler's host,
  whichever way GPUs are arranged. The sizes are for nodes with 64 CPUs and 512 GiB for YARN.
-->
<configuration>
  <!-- A worker may take a whole node. The defaults are 8 GiB and 4 CPUs. -->
  <property>
    <name>yarn.scheduler.maximum-allocation-mb</name>
    <value>524288</value>
  </property>
  <property>
    <name>yarn.scheduler.maximum-allocation-vcores</name>
    <value>64</value>
  </property>

  <!-- CUDA maps far more address space than it uses. -->
  <property>
    <name>yarn.nodemanager.vmem-check-enabled</name>
    <value>false</value>
  </property>

  <!-- Leave yarn.nodemanager.resource.memory.enforced at its default, true. Otherwise YARN kills
       jobs that fit, because it counts a page again for each forked data loader. Hadoop 3.1
       always does that, so there set yarn.nodemanager.pmem-check-enabled to false. -->

  <!-- A job's PATH. Containers do not inherit the NodeManager's, whatever
       yarn.nodemanager.env-whitelist says. Add the folders of the nodes' Python and MPI.
       Hadoop 3.1 reads only PATH=FOLDERS as an entry of yarn.nodemanager.admin-env. -->
  <property>
    <name>yarn.nodemanager.admin-env.PATH</name>
    <value>/usr/local/bin:/usr/bin:/bin</value>
  </property>

  <!-- Two PyTorch environments fill the default 10 GiB, and are then fetched again and again. -->
  <property>
    <name>yarn.nodemanager.localizer.cache.target-size-mb</name>
    <value>51200</value>
  </property>

  <!-- Only the Fair Scheduler reads this. Without it a node gets one container for each
       heartbeat. -->
  <property>
    <name>yarn.scheduler.fair.assignmultiple</name>
    <value>true</value>
  </property>
</configuration>
