"""Puts the scheduler's parts together and runs them."""
