"""A model of one deformable node, whose result with zero offsets is known without PyTorch."""

import numpy as np

import trtconv
from tests.support import graphs

WEIGHT = graphs.random_arrays(w=(8, 16, 1, 1))["w"]
PROFILES = {
    "x": ((1, 16, 1, 1), (2, 16, 8, 8), (32, 16, 32, 32)),
    "offset": ((1, 2, 1, 1), (2, 2, 8, 8), (32, 2, 32, 32)),
}


def write_model(folder):
    text = 'g (float[n,16,h,w] x, float[m,2,i,j] offset) => (float[n,8,h,w] y) { ["dcn"] y = DeformConv(x, w, offset) }'
    return graphs.write(folder / "small.onnx", text, w=WEIGHT)


def build(folder, precision="fp32"):
    trtconv.build(write_model(folder), folder / "small.engine", precision, PROFILES)
    return folder / "small.engine"


def case(batch=2, height=8, width=8, seed=0):
    """Inputs that move the image one pixel to the left, and the output."""
    x = graphs.random_arrays(seed, x=(batch, 16, height, width))["x"]
    offset = np.zeros((batch, 2, height, width), np.float32)
    offset[:, 1] = 1
    moved = np.concatenate([x[..., 1:], np.zeros_like(x[..., :1])], -1)
    return {"x": x, "offset": offset}, np.einsum("oc,nchw->nohw", WEIGHT[..., 0, 0], moved)
