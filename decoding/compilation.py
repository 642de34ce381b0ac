"""`jax.jit` for decoding strategies, which take functions as arguments."""

import functools
from collections.abc import Callable

import jax
from jax.tree_util import Partial


def wrap_callables[Tree](tree: Tree) -> Tree:
    """Wraps each callable leaf of `tree` in a `Partial`, so that `jax.jit` accepts it.

    A plain function then compiles once, and arrays bound in a `Partial`, such as parameters or
    alpha, can change without recompilation.
    """
    return jax.tree.map(lambda leaf: Partial(leaf) if callable(leaf) else leaf, tree)


def jit_strategy[**Arguments, Result](
    *static_argnames: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Returns a `jax.jit` decorator that applies `wrap_callables` to the arguments.

    Integer keyword arguments in `static_argnames` must be positive; `compactions` may be 0.
    """

    def decorate_strategy(strategy: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        jitted = jax.jit(strategy, static_argnames=static_argnames)

        @functools.wraps(strategy)
        def call_jitted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            for name in static_argnames:
                value, minimum = kwargs.get(name), 0 if name == "compactions" else 1
                if type(value) is int and value < minimum:
                    raise ValueError(f"{name} must be at least {minimum}, got {value}.")
            wrapped_args, wrapped_kwargs = wrap_callables((args, kwargs))
            return jitted(*wrapped_args, **wrapped_kwargs)

        return call_jitted

    return decorate_strategy
