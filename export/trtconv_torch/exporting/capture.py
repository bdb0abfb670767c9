"""Traces a model with torch.export, and explains a failure in the terms of the user's code."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.fx.experimental._config as symbolic_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trtconv.errors import Error
from trtconv.importing import describe_failure
from trtconv_torch.exporting import assertions
from trtconv_torch.exporting.flat import Axes, FlatModel
from trtconv_torch.exporting.follow_example import ExampleValues

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), contextlib.__file__)


def run_example(model: FlatModel) -> None:
    model.mode = ExampleValues()
    try:
        with torch.no_grad():
            model(*(example.clone() for example in model.examples))
    except Exception as error:
        raise Error(f"the model fails on the example inputs: {describe_failure(error, _LIBRARIES)}") from None


def capture(model: FlatModel, axes: Sequence[Axes]) -> torch.export.ExportedProgram:
    dynamic = (tuple(dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in axes),) if any(axes) else None
    try:
        # Without this setting, an example of batch 1 fixes the batch.
        oblivious = symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
        with oblivious, torch.no_grad(), assertions.passing():
            return torch.export.export(model, model.examples, dynamic_shapes=dynamic, strict=False)
    except GuardOnDataDependentSymNode as error:
        place = describe_failure(error, _LIBRARIES).partition("\n")[2]
        raise Error(
            f"the model branches on a tensor's value, which an engine cannot do.\n{place}\nUse torch.where or "
            "torch.cond, or take the example input's branch for good with --follow-example (follow_example=True)."
        ) from None
    except Exception as error:
        if "Constraints violated" in str(error):
            causes = [line.strip(" -") for line in str(error).splitlines() if line.lstrip().startswith("- ")]
            raise Error(
                f"the model fixes an axis that was asked to be dynamic. {_name_inputs(' '.join(causes)[:800], model)}"
            ) from None
        raise Error(f"cannot export the model: {describe_failure(error, _LIBRARIES)}") from None


def _name_inputs(text: str, model: FlatModel) -> str:
    for index, name in enumerate(model.input_names):
        text = text.replace(f"L['tensors'][{index}]", name)
    return text


@contextlib.contextmanager
def quiet() -> Iterator[Any]:
    """PyTorch prints whole graphs on a failure, and warns of its own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
