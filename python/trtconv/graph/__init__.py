"""Reading, rewriting and writing ONNX graphs. Nothing here needs TensorRT, a GPU or PyTorch."""
