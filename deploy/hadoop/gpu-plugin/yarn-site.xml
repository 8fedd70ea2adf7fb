<?xml version="1.0"?>
<!--
  YARN's GPU plugin picks the devices and isolates them. It needs the devices controller of
  cgroup v1, so a host with only cgroup v2 must use gpu-counted. Merge into yarn-site.xml on the
  GPU nodes. These settings follow Hadoop's "Using GPU On YARN", and have not been run.
-->
<configuration>
  <property>
    <name>yarn.nodemanager.resource-plugins</name>
    <value>yarn.io/gpu</value>
  </property>

  <!-- Found through nvidia-smi. Or list them as INDEX:MINOR. -->
  <property>
    <name>yarn.nodemanager.resource-plugins.gpu.allowed-gpu-devices</name>
    <value>auto</value>
  </property>

  <!-- Only this executor isolates. The group and the hierarchy must match container-
       executor.cfg. -->
  <property>
    <name>yarn.nodemanager.container-executor.class</name>
    <value>org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.group</name>
    <value>hadoop</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.cgroups.hierarchy</name>
    <value>/hadoop-yarn</value>
  </property>

  <!-- Optional. The kernel then holds every application on these nodes to its memory, and counts
       shared pages once. Without it, only yarn-gpu's own jobs are held to theirs. -->
  <property>
    <name>yarn.nodemanager.resource.memory.enabled</name>
    <value>true</value>
  </property>

  <!-- For jobs in Docker images. The default needs a service that NVIDIA has retired. -->
  <property>
    <name>yarn.nodemanager.resource-plugins.gpu.docker-plugin</name>
    <value>nvidia-docker-v2</value>
  </property>
</configuration>
