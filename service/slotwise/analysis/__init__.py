"""Offline tools: reading recordings and traces, simulating a scheduler, and replay."""
