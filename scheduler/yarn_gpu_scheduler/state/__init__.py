"""All that survives a restart: the journal, the scheduler's identity, tokens and secrets."""
