"""What every gRPC client and server of ours shares."""
