"""A job's curves: how they are checked, stored, read and drawn."""
