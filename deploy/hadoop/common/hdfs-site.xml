<?xml version="1.0"?>
<!-- Merge into hdfs-site.xml on the NameNodes. -->
<configuration>
  <!-- Saves then avoid a silent DataNode after 30 seconds, instead of 10 minutes. -->
  <property>
    <name>dfs.namenode.avoid.write.stale.datanode</name>
    <value>true</value>
  </property>
</configuration>
