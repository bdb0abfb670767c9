"""Running engines on a GPU, and ONNX files on a CPU."""
