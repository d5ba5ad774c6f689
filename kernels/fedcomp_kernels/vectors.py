"""SIMD vectors for compiled loops, which LLVM maps to whatever registers the processor has.

LLVM's own vectoriser leaves the end of every row to scalar code, and gives up on loops with many
sums. With these, a loop takes ``LANES`` values at a time, and masks the lanes past the end.

Arithmetic, comparisons, ``abs``, ``min`` and ``max`` work lane by lane, on two vectors of one type
or on a vector and then a number. Unlike Numba's scalars, integers never widen.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Twice the width of the registers would leave too few of them for a loop with many sums.
LANES = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_LANE_NUMBERS = ir.Constant(ir.VectorType(_INT32, LANES), list(range(LANES)))
_Emit = Callable[..., Any]


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


@intrinsic
def full(_: Any, number: Any) -> Any:
    """Return a vector with this number, and its type, in every lane."""
    return Vector(number)(number), lambda _, builder, __, args: _splat(builder, args[0])


@intrinsic
def first_lanes(_: Any, count: Any) -> Any:
    """Return a mask that is true in the first ``count`` lanes, which is from 0 to 2^31."""
    return Vector(types.boolean)(types.intp), lambda _, b, __, args: _first_lanes(b, args[0])


@intrinsic
def load(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Read up to ``count`` items of a flat, contiguous array. Lanes beyond those are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        pointer = _pointer(context, builder, array, *args)
        result = cgutils.alloca_once(builder, kind)
        with _if_whole(builder, args[2]) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1, typ=kind), result)
            with part:
                operands = pointer, _INT32(1), _first_lanes(builder, args[2]), kind(None)
                name = f"masked.load.{_suffix(kind)}.p0"
                builder.store(_call(builder, name, kind, *operands), result)
        return builder.load(result)

    return Vector(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, start: Any, count: Any, vector: Any) -> Any:
    """Write up to ``count`` lanes to a flat, contiguous array of their type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = _pointer(context, builder, array, *args[:3])
        with _if_whole(builder, args[2]) as (whole, part):
            with whole:
                builder.store(args[3], pointer, align=1)
            with part:
                operands = args[3], pointer, _INT32(1), _first_lanes(builder, args[2])
                _call(builder, f"masked.store.{_suffix(args[3].type)}.p0", ir.VoidType(), *operands)

    return types.none(array, types.intp, types.intp, Vector(array.dtype)), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for an item to be brought into the cache. It may be past the array's end."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        pointer = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        _call(builder, "prefetch.p0", ir.VoidType(), pointer, *map(_INT32, (0, 2, 1)))

    return types.none(array, types.intp), emit


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """As ``astype``, from signed integers or floats. A float must fit an integer's type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, target = vector.dtype, signature.return_type.dtype
        if source == target:
            return args[0]
        is_wider = target.bitwidth > source.bitwidth
        if _is_float(source) == _is_float(target):
            names = ("fptrunc", "fpext") if _is_float(source) else ("trunc", "sext")
            name = names[is_wider]
        else:
            name = "fptosi" if _is_float(source) else "sitofp"
        return getattr(builder, name)(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.dtype)(vector, dtype), emit


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Any:
    """Take the same bits as another type of the same width."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.dtype)(vector, dtype), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """As NumPy's, where ``other`` may be a number."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(*args[:2], _like(context, builder, args[2], other, chosen))

    return chosen(mask, chosen, other), emit


@intrinsic
def rint(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, args: _each_lane(builder, "rint", args[0])


@intrinsic
def floor(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, args: _each_lane(builder, "floor", args[0])


@intrinsic
def mask_bits(_: Any, mask: Any) -> Any:
    """Return a mask as the low bits of a word, with the first lane lowest."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(LANES)), _INT64)

    return types.uint64(mask), emit


@intrinsic
def load_word(_: Any, data: Any, start: Any) -> Any:
    """Read eight bytes from anywhere in a byte array, as a little-endian word."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_word_pointer(context, builder, data, *args), align=1, typ=_INT64)

    return types.uint64(data, types.intp), emit


@intrinsic
def store_word(_: Any, data: Any, start: Any, word: Any) -> Any:
    """Undo :func:`load_word`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _word_pointer(context, builder, data, *args[:2]), align=1)

    return types.none(data, types.intp, types.uint64), emit


def _reduction(of_floats: str, of_integers: str) -> Any:
    def define(_: Any, vector: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
            kind, is_float = args[0].type, _is_float(vector.dtype)
            name = f"vector.reduce.{of_floats if is_float else of_integers}.{_suffix(kind)}"
            start = [kind.element(0)] if is_float and of_floats == "fadd" else []
            flags = ("reassoc",) if is_float else ()
            return _call(builder, name, kind.element, *start, args[0], flags=flags)

        return vector.dtype(vector), emit

    return intrinsic(define)


# Over the lanes of floats or signed integers. Floats are added in any order.
total = _reduction("fadd", "add")
smallest = _reduction("fmin", "smin")
largest = _reduction("fmax", "smax")


def _binary(functions: list[Any], emit: _Emit, *, is_test: bool = False) -> None:
    """Teach Numba an operator. ``emit`` takes a builder, a lane's type and both operands."""

    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
            return Vector(types.boolean) if is_test else left
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        return emit(builder, left.dtype, args[0], _like(context, builder, args[1], right, left))

    for function in functions:
        type_callable(function)(lambda _: typer)
        for right in Vector, types.Number:
            lower_builtin(function, Vector, right)(lower)


def _arithmetic(name: str) -> _Emit:
    return lambda builder, dtype, a, b: getattr(builder, "f" * _is_float(dtype) + name)(a, b)


def _comparison(sign: str) -> _Emit:
    def emit(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
        if _is_float(dtype):
            return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, a, b)
        return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(sign, a, b)

    return emit


def _choice(sign: str) -> _Emit:
    return lambda builder, dtype, a, b: builder.select(
        _comparison(sign)(builder, dtype, a, b), a, b
    )


_binary([operator.add, operator.iadd], _arithmetic("add"))
_binary([operator.sub], _arithmetic("sub"))
_binary([operator.mul], _arithmetic("mul"))
_binary([operator.truediv], _arithmetic("div"))  # Of floats.
_binary([operator.and_], _arithmetic("and_"))
_binary([operator.xor], _arithmetic("xor"))
_binary([operator.lshift], _arithmetic("shl"))
_binary([operator.rshift], _arithmetic("lshr"))  # With zeros from the left.
_binary([min], _choice("<"))
_binary([max], _choice(">"))
_binary([operator.eq], _comparison("=="), is_test=True)
_binary([operator.ne], _comparison("!="), is_test=True)
_binary([operator.gt], _comparison(">"), is_test=True)
_binary([operator.ge], _comparison(">="), is_test=True)
_binary([operator.le], _comparison("<="), is_test=True)
_binary([operator.lt], _comparison("<"), is_test=True)
type_callable(abs)(lambda _: lambda x: x if isinstance(x, Vector) and _is_float(x.dtype) else None)
lower_builtin(abs, Vector)(lambda _, builder, __, args: _each_lane(builder, "fabs", args[0]))


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, types.Float)


def _splat(builder: Any, number: Any) -> Any:
    one = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _INT32(0))
    return builder.shuffle_vector(one, one, _LANE_NUMBERS.type(None))


def _like(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """Turn a number into a vector of this type. A vector stays as it is."""
    if kind == vector:
        return value
    return _splat(builder, context.cast(builder, value, kind, vector.dtype))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, _splat(builder, builder.trunc(count, _INT32)))


def _if_whole(builder: Any, count: Any) -> Any:
    """Many processors lack masked loads and stores, so only the last vector of a run uses one."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: Any) -> Any:
    """Point at a vector in an array. As for any index, NUMBA_BOUNDSCHECK has it checked."""
    if (kind.ndim, kind.layout) != (1, "C"):
        raise TypeError(f"vectors come from flat, contiguous arrays, not from {kind}")
    fields = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        lanes = count.type(LANES)
        used = builder.select(builder.icmp_signed("<", count, lanes), count, lanes)
        for index in start, builder.add(start, builder.sub(used, count.type(1))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    vector = context.get_value_type(Vector(kind.dtype))
    return builder.bitcast(builder.gep(fields.data, [start]), vector.as_pointer())


def _word_pointer(context: Any, builder: Any, kind: Any, data: Any, start: Any) -> Any:
    pointer = _pointer(context, builder, kind, data, start, start.type(8))
    return builder.bitcast(pointer, _INT64.as_pointer())


def _suffix(kind: Any) -> str:
    return f"v{LANES}{kind.element.intrinsic_name}"


def _each_lane(builder: Any, name: str, vector: Any) -> Any:
    return _call(builder, f"{name}.{_suffix(vector.type)}", vector.type, vector)


def _call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, args, fastmath=flags)
