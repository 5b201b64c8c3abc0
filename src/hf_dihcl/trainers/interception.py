"""Intercept a method once, at the outermost override, whichever subclass or mixin defines that."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any


def install_interceptor(cls: type, name: str, interceptor_name: str) -> None:
    """Route calls of the method `name` on instances of `cls` through their method `interceptor_name`.

    Users override `compute_loss`, `training_step` and `get_batch_samples` without calling `super()`, also in mixins
    that precede ours, so an ordinary override would never run. This is the only place where methods are replaced.

    The interceptor receives the bound method and the call's arguments. It is called again by any `super()` call that
    reaches another intercepted class, and must pass those through.
    """
    method = getattr(cls, name)
    if getattr(method, "is_intercepted", False):
        return
    own_method = vars(cls).get(name)

    @wraps(method)
    def call_interceptor(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound_method = getattr(super(cls, self), name) if own_method is None else partial(own_method, self)
        return getattr(self, interceptor_name)(bound_method, *args, **kwargs)

    setattr(cls, name, mark_as_intercepted(call_interceptor))


def mark_as_intercepted[F: Callable[..., Any]](method: F) -> F:
    """Mark a method that calls its interceptor itself."""
    method.is_intercepted = True  # type: ignore[attr-defined]
    return method
