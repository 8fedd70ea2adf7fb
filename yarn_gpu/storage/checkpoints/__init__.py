"""How checkpoints are laid out in a store, and how they follow from each other."""
