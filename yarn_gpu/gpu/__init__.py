"""Finds this machine's GPUs, and reads lists and sizes of GPUs."""
