"""The operator's tools: doctor, the sandbox, the simulator, and the commands that run them."""
