"""The worker: prepares its container, and then starts and watches its ranks."""
