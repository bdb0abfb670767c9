"""A generated scene: merged sweeps of a 32-beam LiDAR over ground and walls.

Its points lie on surfaces, as real ones do. Uniformly random voxels have almost no neighbours, which would flatter a
sparse convolution.
"""

import numpy as np
from numpy.typing import NDArray

GRID = (41, 1440, 1440)  # z, y, x
VOXEL_METRES = (0.075, 0.075, 0.2)  # x, y, z
RANGE_METRES = (-54.0, -54.0, -5.0, 54.0, 54.0, 3.2)
_SENSOR_HEIGHT = 1.8


def points(seed: int = 0, sweeps: int = 10) -> NDArray[np.float64]:
    """Rows of x, y and z in metres."""
    generator = np.random.default_rng(seed)
    walls = generator.uniform(6, 60, size=72)
    pitch, yaw = np.meshgrid(np.radians(np.linspace(-30, 10, 32)), np.linspace(0, 2 * np.pi, 1080, endpoint=False))
    to_ground = _SENSOR_HEIGHT / np.maximum(-np.tan(pitch), 1e-6)
    reach = np.minimum(to_ground, walls[(yaw / (2 * np.pi) * 72).astype(int)])
    found = []
    for sweep in range(sweeps):
        drift = np.where(reach == to_ground, 0.25, 0.02) * sweep
        hits = np.stack([reach * np.tan(pitch), reach * np.sin(yaw), reach * np.cos(yaw) + drift], -1).reshape(-1, 3)
        found.append(hits + generator.normal(0, 0.01, hits.shape))
    return np.concatenate(found)[:, ::-1]


def voxels(seed: int = 0, sweeps: int = 10) -> NDArray[np.int32]:
    """Unique int32 rows of (batch, z, y, x), in random order."""
    cells = np.floor((points(seed, sweeps) - RANGE_METRES[:3]) / VOXEL_METRES).astype(np.int32)[:, ::-1]
    cells = np.unique(cells[((cells >= 0) & (cells < GRID)).all(1)], axis=0)
    return np.pad(np.random.default_rng(seed).permutation(cells), ((0, 0), (1, 0)))
