"""Helpers that know nothing of jobs: files, threads, clocks, units, YAML and terminal output."""
