"""Replays a trace of jobs under a policy, with the same core that the service runs."""
