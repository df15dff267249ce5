"""Between the dictionary of a call's fields and the flat arguments of a PyTorch operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Fields = dict[str, Any]
STUDENT = ("values", "weight", "bias")
WANTS_NOTHING = {f"wants_{name}": False for name in STUDENT}


def learning(fields: Fields) -> list[str]:
    return [name for name in STUDENT if fields.get(f"wants_{name}")]


def wanted(fields: Fields, grads: list[Any]) -> list[Tensor]:
    """Those of the student's three gradients that were asked for, in their inputs' dtypes."""
    return [grads[STUDENT.index(name)].to(fields[name].dtype) for name in learning(fields)]


def gradient_shapes(fields: Fields, *upstreams: object) -> list[Tensor]:
    return [fields[name].new_empty(fields[name].shape) for name in learning(fields)]


class Schema:
    """The tensors come first, and then the other fields, whose names are listed by type."""

    def __init__(self, tensors: tuple[str, ...], options: dict[str, str]) -> None:
        self.tensors = tensors
        self.types = dict.fromkeys(tensors, "Tensor") | dict.fromkeys(WANTS_NOTHING, "bool")
        self.types |= {name: kind for kind, names in options.items() for name in names.split()}

    def flatten(self, fields: Fields) -> list[Any]:
        return [fields.get(name) for name in self.types]

    def parse(self, arguments: tuple[Any, ...]) -> Fields:
        """A field that is None is left out."""
        return {name: x for name, x in zip(self.types, arguments, strict=True) if x is not None}

    def spread(self, names: list[str], grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        """One gradient for each argument."""
        return tuple(map(dict(zip(names, grads, strict=True)).get, self.types))

    def define(
        self, name: str, real: Callable[..., Any], fake: Callable[..., Any], *leading: str
    ) -> None:
        """Both functions take the fields, and then the operator's `leading` arguments."""

        def flat(function: Callable[..., Any]) -> Callable[..., Any]:
            count = len(leading)
            return lambda *given: function(self.parse(given[count:]), *given[:count])

        parameters = [*leading, *(f"{kind}? {field}" for field, kind in self.types.items())]
        # A loss on a head may wait for the GPU, which a CUDA graph cannot.
        tags = (torch.Tag.cudagraph_unsafe,)
        torch.library.define(name, f"({', '.join(parameters)}) -> Tensor[]", tags=tags)
        torch.library.impl(name, "default", flat(real))
        torch.library.register_fake(name, flat(fake))
