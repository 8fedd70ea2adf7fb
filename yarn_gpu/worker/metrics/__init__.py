"""Collects a job's metrics from the library, from its output and from its GPUs."""
