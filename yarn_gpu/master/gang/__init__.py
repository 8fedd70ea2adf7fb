"""The master's decisions: events in, instructions out, with no clock and no I/O."""
