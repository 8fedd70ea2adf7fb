"""The operator's `yarn-gpu` commands, which pyproject.toml registers as entry points."""
