"""Prepares a container before the barrier: its folders, environment and variables."""
