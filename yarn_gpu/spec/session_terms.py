"""What clients, the scheduler and workers must agree on for `exec`, terminals and tunnels."""

# When a job's `env` has this variable, rank 0 waits for a terminal and runs on it.
PTY_VARIABLE = "YARN_GPU_PTY"
# One message carries at most this much input or output.
PIECE_BYTES = 64 << 10
# A client sends a message at least every KEEPALIVE_S, and counts as gone after SILENCE_S.
KEEPALIVE_S = 10.0
SILENCE_S = 60.0
