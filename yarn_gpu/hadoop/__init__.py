"""What both the scheduler and containers need of Hadoop: its configuration, and WebHDFS."""
