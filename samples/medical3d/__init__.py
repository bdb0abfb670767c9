"""MONAI's MedNeXt, unchanged."""
