"""The parts of the adapter for the Hugging Face Trainer."""
