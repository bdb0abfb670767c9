"""Other libraries' layers and functions, which `export` and `accelerate` run on our operators.

Those libraries are never imported, and their compiled extensions are not needed. `tables.py` says what is replaced.
"""

from trtconv_torch.recognisers import (  # noqa: F401  Each adds its entries to the tables.
    attention,
    boxes_3d,
    cameras,
    deformable,
    detection,
    masked,
    pillars,
    point_transformer,
    sampling,
    scatters,
    spconv,
    tvdcn,
)
