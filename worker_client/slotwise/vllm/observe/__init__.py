"""Reporting a stock engine's steps to a sidecar. observer.py runs the other files in turn."""
