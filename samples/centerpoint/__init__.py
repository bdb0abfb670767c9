"""CenterPoint: from padded LiDAR points, through a sparse backbone, to a detection head."""
