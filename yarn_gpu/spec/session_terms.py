"""What clients, the scheduler and workers must agree on for `exec` and `run --pty`."""

# In a job's `env`: rank 0 waits for a terminal, and runs on it.
PTY_VARIABLE = "YARN_GPU_PTY"
# Of input or output, in one message.
PIECE_BYTES = 64 << 10
# A client on a terminal speaks this often, and counts as gone after this much silence.
KEEPALIVE_S = 10.0
SILENCE_S = 60.0
