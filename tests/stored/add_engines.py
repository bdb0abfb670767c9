"""python tests/stored/add_engines.py FOLDER: stores three small engines, their outputs, and the reports on one.

Run it with the release whose engines are to be kept on the path. It needs a GPU and TensorRT, and no PyTorch.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import trtconv

SAMPLES = Path(__file__).parent / "v1"
# Their workspaces hold split-K's partial tiles, an input made channels-last, and statistics.
ENGINES = {"deform_conv": "fp16", "conv_transpose": "fp32", "group_norm": "fp16"}


def build(name, path):
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        trtconv.convert(SAMPLES / f"{name}.onnx", model, precision=ENGINES[name], conv3d="keep")
        trtconv.build(model, path)
    assert b"TCNV" in path.read_bytes()


def main(folder):
    folder.mkdir(parents=True)
    for name, precision in ENGINES.items():
        path, arrays = folder / f"{name}.engine", np.load(SAMPLES / f"{name}.npz")
        build(name, path)
        engine = trtconv.Engine(path)
        outputs = engine({key: arrays[key].astype(np.float32) for key in engine.inputs})
        for key, got in outputs.items():
            error = np.linalg.norm(got - arrays[key]) / np.linalg.norm(arrays[key])
            print(f"{name}: {path.stat().st_size} bytes, error {error:.1e}")
            assert error < (1e-3 if precision == "fp16" else 1e-5)
        np.savez_compressed(path.with_suffix(".npz"), **outputs)
    for command, *options in (["inspect"], ["bench", "--seconds", "0.05"]):
        arguments = [command, folder / "deform_conv.engine", "--json", folder / f"{command}.json", *options]
        subprocess.run([sys.executable, "-m", "trtconv", *arguments], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
