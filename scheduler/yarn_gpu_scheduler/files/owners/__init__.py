"""Reaching HDFS as a job's owner."""
