"""Runs a worker's ranks, and explains how they ended."""
