"""A worker's part in `exec`, `run --pty`, `port-forward` and `stacks`."""
