"""Vector operations on raw addresses, for numba. LLVM lowers them to AVX or NEON, whichever the machine has.

numba's own vectorizer gives up on loops as short as a row, so the kernels use explicit vectors.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FLOAT = ir.FloatType()
_BYTE = ir.IntType(8)
_INT = ir.IntType(32)
_LONG = ir.IntType(64)


class Vector(types.Type):
    """The numba type of a vector of `width` float32 values."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.width))


def _call(builder: Any, name: str, returned: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(returned, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def _loader(result: Any, alignment: int = 4) -> Any:
    """Return an intrinsic that loads a value of the type `result` from an address."""

    @intrinsic
    def load(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = builder.inttoptr(values[0], context.get_value_type(result).as_pointer())
            return builder.load(pointer, align=alignment)

        return result(types.int64), build

    return load


load1 = _loader(types.float32)
load4 = _loader(Vector(4))
load16 = _loader(Vector(16))
load_int32 = _loader(types.int32)
load_int64 = _loader(types.int64)
#: These load so many bytes from any address, as a little-endian number.
load_bytes1 = _loader(types.uint8, alignment=1)
load_bytes4 = _loader(types.uint32, alignment=1)
load_bytes8 = _loader(types.uint64, alignment=1)


@intrinsic
def copy_bytes16(typing: Any, target: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source = (builder.inttoptr(value, ir.VectorType(_BYTE, 16).as_pointer()) for value in values)
        builder.store(builder.load(source, align=1), target, align=1)

    return types.void(types.int64, types.int64), build


@intrinsic
def equal_bytes64(typing: Any, address: Any, byte: Any) -> Any:
    """Return a bit for each of the 64 bytes at an address, which is set if it equals `byte`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(_BYTE, 64)
        found = builder.load(builder.inttoptr(values[0], kind.as_pointer()), align=1)
        first = builder.insert_element(kind(None), values[1], _INT(0))
        wanted = builder.shuffle_vector(first, first, ir.VectorType(_INT, 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), _LONG)

    return types.uint64(types.int64, types.uint8), build


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the number of the lowest bit that is set."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.uint64), build


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    """Store a vector at an address, or any number as one float32."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()), align=4)

    return types.void(types.int64, value if isinstance(value, Vector) else types.float32), build


@intrinsic
def load_half(typing: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(builder.load(builder.inttoptr(values[0], ir.HalfType().as_pointer())), _FLOAT)

    return types.float32(types.int64), build


@intrinsic
def store_half(typing: Any, address: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        half = ir.HalfType()
        builder.store(builder.fptrunc(values[1], half), builder.inttoptr(values[0], half.as_pointer()))

    return types.void(types.int64, types.float32), build


@intrinsic
def binade(typing: Any, value: Any) -> Any:
    """Return the largest power of two that is not above the value's magnitude."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.and_(builder.bitcast(values[0], _INT), _INT(0x7F800000)), _FLOAT)

    return types.float32(types.float32), build


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(1), _INT(3), _INT(1))

    return types.void(types.int64), build


@intrinsic
def keep_alive(typing: Any, first: Any, second: Any) -> Any:
    """This does nothing. numba frees an array after its last use, even while its address is still in use."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pass

    return types.void(first, second), build


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{vector.width}f32", values[0].type, values[0])

    return vector(vector), build


@intrinsic
def lanes_sum(typing: Any, vector: Any) -> Any:
    """Sum a vector's lanes by adding its halves repeatedly. The order is fixed, so every machine rounds alike."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        width = vector.width
        while width > 1:
            width //= 2
            lanes = ir.VectorType(_INT, width)
            lower = builder.shuffle_vector(value, value, lanes(list(range(width))))
            upper = builder.shuffle_vector(value, value, lanes(list(range(width, 2 * width))))
            value = builder.fadd(lower, upper)
        return builder.extract_element(value, _INT(0))

    return types.float32(vector), build


def _overload_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Overload an operator with an LLVM instruction, for two vectors or for a vector and a number."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        result = left if isinstance(left, Vector) else right

        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def broadcast(value: Any) -> Any:
                if isinstance(value.type, ir.VectorType):
                    return value
                first = builder.insert_element(context.get_value_type(result)(None), value, _INT(0))
                return builder.shuffle_vector(first, first, ir.VectorType(_INT, result.width)(None))

            return getattr(builder, instruction)(*map(broadcast, values))

        return result(*(side if isinstance(side, Vector) else types.float32 for side in (left, right))), build

    @overload(operation, strict=False)
    def _(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if Vector in (type(left), type(right)) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
