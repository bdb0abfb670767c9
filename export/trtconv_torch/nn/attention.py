"""Multi-scale deformable attention as a layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtconv.errors import Error
from trtconv_torch.ops.attention import deform_attention


class MultiScaleDeformableAttention(nn.Module):
    """With the arguments and the checkpoints of mmcv's class of this name. It adds its query to its result."""

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        *,
        dropout: float = 0.1,
        batch_first: bool = False,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        width = int(embed_dims * value_proj_ratio)
        if width % num_heads:
            raise Error(f"{num_heads} heads do not divide {width} channels.")
        self.points, self.batch_first = (num_heads, num_levels, num_points), batch_first
        self.sampling_offsets = nn.Linear(embed_dims, 2 * math.prod(self.points))
        self.attention_weights = nn.Linear(embed_dims, math.prod(self.points))
        self.value_proj, self.output_proj = nn.Linear(embed_dims, width), nn.Linear(width, embed_dims)
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As in the paper: equal weights, and each head's points in a row in a direction of its own."""
        heads, levels, points = self.points
        for layer in (self.sampling_offsets, self.attention_weights, self.value_proj, self.output_proj):
            layer.bias.zero_()
            (nn.init.xavier_uniform_ if layer in (self.value_proj, self.output_proj) else nn.init.zeros_)(layer.weight)
        directions = torch.view_as_real(torch.exp(2j * math.pi * torch.arange(heads) / heads))
        steps = torch.einsum(
            "hc,p->hpc", directions / directions.abs().amax(1, keepdim=True), 1.0 + torch.arange(points)
        )
        self.sampling_offsets.bias.copy_(steps[:, None].expand(-1, levels, -1, -1).flatten())

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Tensor | Sequence[Sequence[int]] | None = None,
        level_start_index: Tensor | Sequence[int] | None = None,
        **_: Any,
    ) -> Tensor:
        """`key` is unused. `value` and `identity` default to `query`."""
        if reference_points is None or spatial_shapes is None:
            raise Error("deformable attention needs reference_points and spatial_shapes.")
        value, identity = (query if given is None else given for given in (value, identity))
        query = query if query_pos is None else query + query_pos
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)
        value = self.value_proj(value)
        if key_padding_mask is not None:
            value = value.masked_fill(key_padding_mask[..., None], 0.0)
        sums = deform_attention(
            value.unflatten(2, (self.points[0], -1)),
            spatial_shapes,
            level_start_index,
            self.sampling_offsets(query).unflatten(2, (*self.points, 2)),
            self.attention_weights(query).unflatten(2, self.points),
            reference_points=reference_points,
            softmax=True,
        )
        output = self.output_proj(sums)
        return self.dropout(output if self.batch_first else output.transpose(0, 1)) + identity
