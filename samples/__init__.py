"""Whole models, each taken from PyTorch to an engine. Run one with `python -m samples.<name>`."""
