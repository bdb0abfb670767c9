"""From a PyTorch model to an ONNX file."""
