"""`package`: a model as a Triton repository, an image and a Kubernetes deployment."""
