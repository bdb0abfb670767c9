"""CenterPoint: from padded LiDAR points, through a sparse backbone, to final boxes."""
