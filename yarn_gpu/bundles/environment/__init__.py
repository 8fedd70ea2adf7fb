"""A job's environment: found, built and packed by the client, and laid out again by workers."""
