"""The operators computed by other means than our references, in FP64."""

import itertools

import torch
from torch.nn import functional


def sample_by_grid(
    input,
    offset,
    mask,
    kernel_size,
    stride,
    padding,
    dilation,
    groups,
    offset_scale=1.0,
    softmax=False,
    remove_center=False,
):
    batch, height, width, _ = input.shape
    taps = [(u, v) for v in range(kernel_size[1]) for u in range(kernel_size[0])]
    taps = [tap for tap in taps if not (remove_center and tap == (kernel_size[0] // 2, kernel_size[1] // 2))]
    offset, mask = offset.double().unflatten(3, (groups, -1, 2)), mask.double().unflatten(3, (groups, -1))
    mask = mask.softmax(4) if softmax else mask
    maps = input.double().unflatten(3, (groups, -1)).permute(0, 3, 4, 1, 2).flatten(0, 1)
    outputs = torch.meshgrid(*(torch.arange(size, device=input.device) for size in offset.shape[1:3]), indexing="ij")
    result = 0
    for index, tap in enumerate(taps):
        grid = []
        for axis, size in ((1, width), (0, height)):
            centre = dilation[axis] * (kernel_size[axis] - 1) // 2
            moved = (tap[axis] * dilation[axis] - centre + offset[..., index, 1 - axis]) * offset_scale
            grid.append((2 * (outputs[axis][..., None] * stride[axis] - padding[axis] + centre + moved) + 1) / size - 1)
        samples = functional.grid_sample(maps, torch.stack(grid, -1).movedim(3, 1).flatten(0, 1), align_corners=False)
        result = result + samples.unflatten(0, (batch, groups)).permute(0, 3, 4, 1, 2) * mask[..., index, None]
    return result.flatten(3)


def masked_dense(input, mask, weight, bias=None, stride=1, padding=0, dilation=1, fill=0.0, norm=None):
    z = functional.conv2d(input, weight, bias, stride, padding, dilation, input.shape[1] // weight.shape[1])
    if norm:
        mean, rstd = (part.repeat_interleave(z.shape[1] // part.shape[1], 1)[..., None, None] for part in norm[:2])
        z = norm[2][:, None, None] * rstd * (z - mean) + norm[3][:, None, None]
    return torch.where(mask != 0, z, fill)


def flex_by_loop(features, theta, beta, neighbours, positions, transposed=False):
    features, theta, beta, positions = (tensor.double() for tensor in (features, theta, beta, positions))
    result = features.new_zeros(features.shape[0], beta.shape[1], features.shape[2])
    for b, k, n in itertools.product(*map(range, neighbours.shape)):
        if 0 <= (j := int(neighbours[b, k, n])) < features.shape[2]:
            weight = beta + torch.tensordot(positions[b, :, j] - positions[b, :, n], theta, 1)
            result[b, :, j if transposed else n] += features[b, :, n if transposed else j] @ weight
    return result


def attention_by_loop(value, shapes, locations, weights):
    result = torch.zeros(*locations.shape[:3], value.shape[3], dtype=torch.float64)
    levels = value.double().split([int(height * width) for height, width in shapes], 1)
    for n, q, m, level, p in itertools.product(*map(range, weights.shape)):
        height, width = map(int, shapes[level])
        x, y = (
            float(locations[n, q, m, level, p, 0]) * width - 0.5,
            float(locations[n, q, m, level, p, 1]) * height - 0.5,
        )
        for row, column in itertools.product(range(height), range(width)):
            if (share := max(1 - abs(y - row), 0) * max(1 - abs(x - column), 0)) > 0:
                result[n, q, m] += share * float(weights[n, q, m, level, p]) * levels[level][n, row * width + column, m]
    return result.flatten(2)


def cloud(sizes, shape, channels, dtype=torch.float64):
    """Features and unique coordinates of clouds with these numbers of sites, shuffled together."""
    cells = torch.cartesian_prod(*map(torch.arange, shape))
    sites = torch.cat(
        [
            functional.pad(cells[torch.randperm(len(cells))[:size]], (1, 0), value=image)
            for image, size in enumerate(sizes)
        ]
    )
    return torch.randn(len(sites), channels).to(dtype), sites[torch.randperm(len(sites))].int()


def filled(features, indices, shape, batch):
    grid = features.new_zeros(batch, *shape, features.shape[1], dtype=torch.float64)
    grid[tuple(indices.long().T)] = features.double()
    return grid.movedim(-1, 1)
