"""The pure planner: a config and a step in, a plan out. `pipeline.py` lists the stages in order."""
