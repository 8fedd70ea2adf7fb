"""The parts of the adapter for Lightning. `fit` is where they come together."""
