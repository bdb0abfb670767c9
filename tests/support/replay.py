"""Runs an engine from one captured CUDA graph, in the Python that has TensorRT."""

import subprocess

import numpy as np

from samples.engines import engine_python

SCRIPT = """
import sys, numpy, trtconv
engine = trtconv.Engine(sys.argv[1], contexts=1)
for path in sys.argv[2:]:
    numpy.savez(path, **engine(dict(numpy.load(path))))
assert len(engine._pool._idle[0].graphs) == 1, "no CUDA graph was captured"
"""


def replay(engine, batches):
    """The inputs have one shape, so that all after the first come from the graph."""
    paths = [engine.with_suffix(f".{number}.npz") for number in range(len(batches))]
    for path, inputs in zip(paths, batches, strict=True):
        np.savez(path, **inputs)
    subprocess.run([engine_python(), "-c", SCRIPT, engine, *paths], check=True)
    return [dict(np.load(path)) for path in paths]
