"""A worker's part in `exec`, `run --pty` and `stacks`."""
