"""Specialises a portable model for one precision."""
