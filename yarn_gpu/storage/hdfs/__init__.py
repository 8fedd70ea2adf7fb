"""Reaches HDFS through its REST interface, WebHDFS."""
