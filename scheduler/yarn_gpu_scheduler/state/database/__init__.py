"""The databases that can hold the state: SQLite and PostgreSQL, with one schema."""
