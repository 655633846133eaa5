"""What a worker says once. `planner/config.py` completes these settings by their layout, and checks them."""
