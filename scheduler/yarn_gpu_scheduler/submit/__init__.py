"""Turns a submit or a resume into a queued job."""
