"""Finds this machine's GPUs, and reads lists of them."""
