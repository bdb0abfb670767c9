"""For tests that export sparse models and run them on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import trtconv_torch
from trtconv.operators.sparse import OPEN
from trtconv.runtime.loading import load_runnable
from trtconv_torch import cpu_nodes

ROWS = {"features": [0], "indices": [0]}


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    """The references leave zeros past a count. An engine leaves anything: here NaN, and sites among the real ones."""
    torch.set_num_threads(1)  # On more, spconv gets a few rows wrong at random.
    run_node, rng = cpu_nodes.run_node, np.random.default_rng(0)

    def poisoning(operator, inputs, attributes):
        outputs = run_node(operator, inputs, attributes)
        if attributes.get("capacity") == OPEN:  # It would have no padding.
            outputs = run_node(operator, inputs, attributes | {"capacity": len(outputs[0]) + 9})
        if operator.name in ("voxelize", "hard_voxelize", "sparse_sites"):
            count, padded = outputs[-2], outputs[:-2][:3]
        elif operator.name == "sparse_cells":
            count, padded = outputs[-2], outputs[:1]
        elif operator.name in ("sparse_conv", "sparse_pool", "activate_rows", "scatter_rows"):
            port = operator.port("base_count" if operator.name == "scatter_rows" else "count")
            count, padded = [*inputs, None, None][port], outputs
        else:
            return outputs
        for rows in padded if count is not None else ():
            padding, highest = rows[count.item() :], [2, 4, 4, 4][: rows.shape[1]] if rows.ndim == 2 else 4
            padding[:] = np.nan if rows.dtype.kind == "f" else rng.integers(0, highest, padding.shape)
        return outputs

    monkeypatch.setattr(cpu_nodes, "run_node", poisoning)


class Rows(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, features, indices):
        return self.function(self.layers, features, indices)


def exported(model, folder, inputs, dynamic=ROWS, **options):
    trtconv_torch.export(model.eval(), inputs, folder / "m.onnx", dynamic, **options)
    return load_runnable(folder / "m.onnx")
