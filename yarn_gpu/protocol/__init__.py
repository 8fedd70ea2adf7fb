"""What clients, the scheduler, masters and workers agree on, and the gRPC plumbing between them."""
