"""The scheduler's configuration file and its sections."""
