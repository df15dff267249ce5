"""Finds a model among its wrappers, and changes what a module does for a while."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.nn import Module

from fusel.torch import Error

#: A patched model keeps its earlier forward under this name, so that a deep copy gets its own.
UNPATCHED = "_fusel_unpatched_forward"


class NotUnderstood(Error):
    """A model's head is not one that a Head can stand for."""


def causal_model(op: str, model: object) -> Any:
    """The `transformers` model inside any wrappers, such as PEFT's, DDP's or torch.compile's."""
    from transformers import PreTrainedModel

    for module in model.modules() if isinstance(model, Module) else ():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            return module
    raise NotUnderstood(
        f"{op}: {type(model).__name__} is no transformers model with output embeddings"
    )


@contextmanager
def overridden(module: Module, **attributes: object) -> Iterator[None]:
    own = vars(module)
    saved = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(saved)


def standing_in(
    module: Module, forward: Callable[..., Any], hooks_of: str | None = None
) -> AbstractContextManager[None]:
    """Sends calls of the module to `forward`, past all its hooks but those of one package."""

    def kept(hooks: dict[int, Any]) -> dict[int, Any]:
        return OrderedDict(
            (key, hook)
            for key, hook in hooks.items()
            if hooks_of and getattr(hook, "__module__", "").startswith(hooks_of)
        )

    return overridden(
        module,
        forward=forward,
        _compiled_call_impl=None,
        _forward_pre_hooks=kept(module._forward_pre_hooks),
        _forward_hooks=kept(module._forward_hooks),
    )
