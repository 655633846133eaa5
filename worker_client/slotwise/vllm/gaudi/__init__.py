"""Driving vllm-gaudi's own model runner. driver.py runs the other files in turn."""
