"""Calls a stand-in with an autograd function's arguments by their names. Forks keep a class's name and reorder them."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trtconv.errors import Error
from trtconv_torch.recognisers.tables import Function


def adapted(kind: type, words: Sequence[str], stand_in: Function) -> Function | None:
    """A `forward` for the class, if its own has a parameter for each word. A word that ends in "?" may be missing.

    The empty word stands for the first parameter that no other word has claimed.
    """
    signature = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    free = list(signature.parameters)[1:]
    found: dict[str, str | None] = {}
    for word in sorted(words, key=len, reverse=True):
        names = _candidates(word.removesuffix("?"), free)
        if len(names) > 1 or not (names or word.endswith("?")):
            return None
        found[word] = free.pop(free.index(names[0])) if names else None

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if unread := [name for name in free if isinstance(bound.arguments[name], Tensor)]:
            raise Error(
                f"{kind.__name__} takes the tensor '{unread[0]}', which the function that trtconv knows by this name "
                "does not. Give its layer a forward in PyTorch with trtconv_torch.register_layer."
            )
        return stand_in(*(bound.arguments.get(found[word] or "") for word in words))

    return forward


def _candidates(word: str, names: list[str]) -> list[str]:
    if not word:
        return names[:1]
    return [word] if word in names else [name for name in names if word in name and not name.endswith("groups")]
