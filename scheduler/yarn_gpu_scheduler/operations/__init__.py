"""Monitoring, logging, reloading queues, pruning, backups and restores."""
