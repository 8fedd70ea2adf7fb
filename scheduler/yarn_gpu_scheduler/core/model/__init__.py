"""The core's data: jobs, resources, events and settings."""
