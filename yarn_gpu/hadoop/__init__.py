"""A site's Hadoop configuration, and how to trust and log in to its web servers."""
