"""Tells users by mail or webhook that a job has ended or is suspended."""
