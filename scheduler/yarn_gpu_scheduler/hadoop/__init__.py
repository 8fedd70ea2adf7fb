"""The scheduler's client of Hadoop: its login, and the ResourceManager's REST API."""
