"""Inference with plain TensorRT and PyCUDA."""
