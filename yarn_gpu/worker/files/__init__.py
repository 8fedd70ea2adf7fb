"""A job's files on a worker: finding what it wrote, storing that, and bringing it back."""
