"""Tells users why a job waits or stops, and when it may start."""
