"""What the planner knows of requests: their ids, fixed rows and blocks."""
