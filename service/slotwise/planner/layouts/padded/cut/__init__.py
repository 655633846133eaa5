"""Cut a step into the passes of the padded layout. passes.py runs the other files in turn."""
