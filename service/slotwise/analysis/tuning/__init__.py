"""Fit buckets or capture sizes to a load. fit.py runs the other files in turn."""
