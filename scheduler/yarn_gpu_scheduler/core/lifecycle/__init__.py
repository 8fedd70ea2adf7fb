"""Takes an admitted job through its start, its attempts and its end."""
