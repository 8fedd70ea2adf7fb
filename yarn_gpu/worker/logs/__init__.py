"""Turns what the ranks print into the job's stored log."""
