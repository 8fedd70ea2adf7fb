"""Prepares a container before the start barrier: its folders, environment and variables."""
