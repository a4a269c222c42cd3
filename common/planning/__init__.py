"""Compiles programs for H100s that are not there, and reads what they would need."""
