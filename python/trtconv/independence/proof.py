"""Whether requests to a model may share a batch."""

from collections.abc import Mapping

import onnx_ir as ir

from trtconv import limits
from trtconv.errors import Error
from trtconv.graph.batches import following
from trtconv.graph.batches.facts import Content, Rows, UnprovedError, expect
from trtconv.signature import Profile


def batch_obstacle(model: ir.Model, largest: int) -> str | None:
    """Why requests may not be joined into so many rows. None if each then gets what it would get alone."""
    try:
        for limit in limits.of_model(model):
            _check_limit(limit, largest)
        model = model.clone()
        facts = following.start(model)
        following.follow(model.graph, facts)
        for value in model.graph.outputs:
            rows = facts.rows.get(value)
            expect(rows and rows[:3] == Rows(0)[:3], f"the first axis of the output '{value.name}' is not the batch")
            expect(rows and rows.content == Content.OWN, f"the output '{value.name}' depends on a row's place")
    except UnprovedError as reason:
        return str(reason)
    return None


def obstacle_within(model: ir.Model, profiles: Mapping[str, Profile]) -> str | None:
    """For the batches that an engine with these profiles takes."""
    return batch_obstacle(model, min((profile[2][0] for profile in profiles.values() if profile[2]), default=1))


def refuse_batching(obstacle: str | None) -> None:
    if obstacle:
        raise Error(f"requests to this model cannot share a batch: {obstacle}. Leave out --max-batch.")


def _check_limit(limit: limits.Limit, largest: int) -> None:
    """Past such a limit, the model's own code would have done something else."""
    axes = {axis for _, axis in limit.axes}
    holds = (limit.holds({name: (batch,) for name, _ in limit.axes}) for batch in range(1, largest + 1))
    expect(0 not in axes or (axes == {0} and all(holds)), f"it was exported only for {limit}")
