"""TensorRT itself: choosing and loading it, and building engines."""
