"""Decides which waiting jobs start, and which running jobs stop for them."""
