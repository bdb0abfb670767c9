"""CenterNet: a ResNet-18 and three DCNv2 up-sampling stages."""
