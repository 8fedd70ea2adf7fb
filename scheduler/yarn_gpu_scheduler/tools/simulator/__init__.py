"""Tries a policy on a trace, with the core that the service runs."""
