"""What each launcher needs in order to start its ranks."""
