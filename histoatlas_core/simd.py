"""A float32 SIMD vector type for Numba kernels, so that one instruction processes ``LANE_COUNT`` resamples.

Bootstrap ranks are cumulative sums in each column's sort order. Neither BLAS nor the compiler can vectorise along that
order, but it is the same for every resample. Lanes are independent, so no result depends on the other lanes.

Numba's cache does not detect changes to this file: delete ``__pycache__`` after editing it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from histoatlas_core.array_types import Float32Array

# Code compiled for a named CPU is cached across hosts, so its vector width must not depend on the host.
LANE_COUNT = 16 if vars(config)["CPU_NAME"] is None and binding.get_host_cpu_features().get("avx512f") else 8
_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


def allocate_vectors(*shape: int) -> Float32Array:
    """Return zeros of shape (*shape, LANE_COUNT), aligned so that no vector spans two cache lines."""
    size = math.prod(shape) * LANE_COUNT
    buffer = np.zeros(size + LANE_COUNT, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % LANE_COUNT
    return buffer[start : start + size].reshape(*shape, LANE_COUNT)


class _VectorType(types.Type):
    pass


_vector_type = _VectorType("lanes")
register_model(_VectorType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, _VECTOR))


def _define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Apply Numba's ``intrinsic``, hiding from mypy that callers pass values where ``definition`` takes types."""
    return intrinsic(definition)


def _to_vectors(context: Any, builder: Any, value_types: Any, values: Any) -> list[Any]:
    """Broadcast each scalar in ``values`` to all lanes, and leave vectors unchanged."""
    vectors = []
    for value_type, value in zip(value_types, values, strict=True):
        if value_type != _vector_type:
            number = context.cast(builder, value, value_type, types.float32)
            first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
            value = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))
        vectors.append(value)
    return vectors


def _get_item_pointer(context: Any, builder: Any, array_type: Any, array: Any, index_type: Any, index: Any) -> Any:
    parts = zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
    indices = [context.cast(builder, part, part_type, types.intp) for part, part_type in parts]
    indices += [cgutils.intp_t(0)] * (array_type.ndim - len(indices))
    return cgutils.get_item_pointer(
        context, builder, array_type, context.make_array(array_type)(context, builder, array), indices
    )


@_define_intrinsic
def load_vector(_: Any, array: Any, *index: Any) -> Any:
    """Load ``array[index]``: either a contiguous last axis, or a scalar that is broadcast to all lanes."""

    def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_item_pointer(context, builder, array, values[0], signature.args[1], values[1])
        if len(index) == array.ndim:
            return _to_vectors(context, builder, [array.dtype], [builder.load(address)])[0]
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return _vector_type(array, types.StarArgTuple.from_types(index)), emit_load


@_define_intrinsic
def store_vector(_: Any, value: Any, array: Any, *index: Any) -> Any:
    """Store the vector ``value`` in ``array[index]``."""

    def emit_store(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_item_pointer(context, builder, array, values[1], signature.args[2], values[2])
        builder.store(values[0], builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return types.void(_vector_type, array, types.StarArgTuple.from_types(index)), emit_store


def _define_lanewise_intrinsic(emit: Callable[..., Any]) -> Any:
    """Build an element-wise intrinsic of vectors or scalars from ``emit``, which generates its LLVM instructions."""

    def resolve_signature(_: Any, *value_types: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, *_to_vectors(context, builder, value_types, cgutils.unpack_tuple(builder, values[0])))

        return _vector_type(types.StarArgTuple.from_types(value_types)), generate_code

    return _define_intrinsic(resolve_signature)


def _emit_square_root(builder: Any, x: Any) -> Any:
    function_type = ir.FunctionType(_VECTOR, [_VECTOR])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{LANE_COUNT}f32"), [x]
    )


def _register_operators(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    """Lower ``operators`` to an LLVM instruction.

    ``overload`` would compile one function per operator and type pair.
    """

    def emit_operator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(
            *_to_vectors(context, builder, signature.args, values), flags=("contract",)
        )

    for python_operator in operators:
        type_callable(python_operator)(lambda _: lambda a, b: _vector_type if _vector_type in (a, b) else None)
        for value_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(python_operator, *value_types)(emit_operator)


broadcast_scalar = _define_lanewise_intrinsic(lambda builder, x: x)
sqrt = _define_lanewise_intrinsic(_emit_square_root)
select_if_greater = _define_lanewise_intrinsic(
    lambda builder, a, b, if_true, if_false: builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)
)
"""``select_if_greater(a, b, x, y)`` is ``x`` in lanes where ``a > b``, else ``y``. Comparisons with NaN are false."""

_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv)
