"""Reads a job's command: the programs that it starts, and where its params go."""
