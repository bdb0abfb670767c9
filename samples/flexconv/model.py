"""The shapes, the classifier and its training."""

from functools import partial

import torch
from torch import Tensor, nn

from samples.demo import Outputs, Sample
from trtconv_torch import ops
from trtconv_torch.nn import FlexConv

SHAPES = ("sphere", "cube", "cylinder", "octahedron")


def shapes(count: int, size: int = 128) -> tuple[Tensor, Tensor]:
    """Noisy, stretched clouds [count, 3, size] on the unit surfaces of four norms, and their labels."""
    labels, directions = torch.randint(len(SHAPES), (count,)), torch.randn(count, 3, size)
    cylinder = torch.maximum(directions[:, :2].norm(dim=1), directions[:, 2].abs())
    norms = torch.stack([directions.norm(dim=1), directions.abs().amax(1), cylinder, directions.abs().sum(1)])
    points = directions / norms[labels, torch.arange(count), None]
    return points * torch.empty(count, 3, 1).uniform_(0.7, 1.3) + 0.05 * torch.randn_like(points), labels


class Classifier(nn.Module):
    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.convs = nn.ModuleList([FlexConv(3, width), FlexConv(width, width)])
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in self.convs)
        self.classify = nn.Linear(width, len(SHAPES))

    def forward(self, points: Tensor) -> Tensor:
        neighbours, features = ops.knn(points, 8), points
        for conv, norm in zip(self.convs, self.norms, strict=True):
            features = torch.relu(norm(conv(features, neighbours, points)))
        return self.classify(ops.flex_pool(features, neighbours).mean(2))


def train(steps: int) -> Classifier:
    model = Classifier()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        points, labels = shapes(16)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def accuracy(labels: Tensor, found: Outputs) -> float:
    return float((torch.as_tensor(found["output"]).argmax(1) == labels).float().mean())


def sample(steps: int = 150) -> Sample:
    """Its input is 512 shapes that it was not trained on."""
    torch.manual_seed(0)
    model, (points, labels) = train(steps), shapes(512)
    return Sample(
        "flexconv",
        model,
        {"points": points},
        {"points": ((1, 3, 16), (512, 3, 128), (512, 3, 256))},
        accuracy=partial(accuracy, labels),
    )
