"""FP16 against FP32: the verdict, the layers at fault, and the layers to keep in FP32."""
