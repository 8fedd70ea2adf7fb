"""Runs the core: commits each decision to the journal, and then tells the other parts of it."""
