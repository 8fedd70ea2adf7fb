"""What the nodes have, which jobs hold it, and where a gang fits."""
