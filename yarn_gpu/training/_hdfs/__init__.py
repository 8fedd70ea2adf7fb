"""The adapters through which a script reads HDFS in place, with hdfs-native and no libhdfs."""
