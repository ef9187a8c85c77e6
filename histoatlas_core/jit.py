"""Numba compilation options shared by all compiled functions."""

from collections.abc import Callable
from typing import Any, cast

from numba import njit


def compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile ``function`` on first use, without the GIL and with NumPy's semantics for division by zero.

    The machine code is cached beside the source file, or else in the user's cache directory. ``options`` go to
    ``njit``.
    """
    jit_options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    try:
        return cast(Function, njit(cache=True, **jit_options)(function))
    except RuntimeError:  # neither cache directory is writable, as in a read-only container
        return cast(Function, njit(**jit_options)(function))


def compile_kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function that allocates no arrays.

    Disabling Numba's reference counting makes compilation much faster.
    """
    return compile_function(function, _nrt=False, **options)
