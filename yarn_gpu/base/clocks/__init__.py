"""Measuring time in a process that may be paused, on a host whose wall clock may be set."""
