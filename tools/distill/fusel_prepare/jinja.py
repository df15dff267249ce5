"""Gives the text of `apply_chat_template`, in a fraction of its time."""

import functools
from typing import Any


@functools.cache
def compile_template(source: str) -> Any:
    """Keeps the sandbox of `transformers`, but asks it only once for each type and attribute."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment.overlay()
    checked_getattr, dict_attributes = environment.getattr, frozenset(dir(dict))
    safe: set[tuple[type, str]] = set()

    def get_attribute(value: Any, name: str) -> Any:
        kind = type(value)
        if kind is dict and name not in dict_attributes:
            return value[name] if name in value else environment.undefined(obj=value, name=name)
        if (kind, name) in safe and (found := getattr(value, name, safe)) is not safe:
            return found
        found = checked_getattr(value, name)
        # The sandbox wraps or replaces what is not safe.
        if not callable(found) and found is getattr(value, name, safe):
            safe.add((kind, name))
        return found

    environment.getattr = get_attribute
    template = environment.from_string(source)
    template.globals = dict(template.globals)
    return template
