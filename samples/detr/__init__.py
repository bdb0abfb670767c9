"""Deformable DETR from transformers, exported as it comes."""
