"""Starts, watches and ends a job's processes."""
