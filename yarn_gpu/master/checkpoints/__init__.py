"""Publishes the workers' uploads as checkpoints, and prunes old ones."""
