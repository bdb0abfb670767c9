"""Calibrates a float model, and gives it Q/DQ pairs."""
