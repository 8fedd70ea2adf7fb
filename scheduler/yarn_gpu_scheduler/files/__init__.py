"""Reads and writes users' files as their owner."""
