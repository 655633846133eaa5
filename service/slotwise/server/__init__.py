"""The sidecar: thin gRPC and HTTP shells around the planner."""
