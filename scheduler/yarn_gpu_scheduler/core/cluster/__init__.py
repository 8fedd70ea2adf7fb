"""What the nodes have, who holds it, and where a gang fits."""
