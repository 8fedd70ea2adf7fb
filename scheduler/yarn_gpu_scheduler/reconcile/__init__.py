"""Keeps the cluster's applications in step with the journal, also after a restore."""
