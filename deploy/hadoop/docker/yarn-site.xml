<?xml version="1.0"?>
<!--
  Lets jobs set runtime.image. Merge into yarn-site.xml on the nodes that have Docker. These
  settings follow Hadoop's "Launching Applications Using Docker Containers", and have not been run
  with a Docker engine.
-->
<configuration>
  <!-- The default executor ignores an image. The group must match container-executor.cfg. -->
  <property>
    <name>yarn.nodemanager.container-executor.class</name>
    <value>org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.group</name>
    <value>hadoop</value>
  </property>

  <!-- Masters, and jobs without an image, need the default runtime. -->
  <property>
    <name>yarn.nodemanager.runtime.linux.allowed-runtimes</name>
    <value>default,docker</value>
  </property>
</configuration>
