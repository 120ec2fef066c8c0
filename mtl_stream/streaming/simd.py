"""Vector instructions for kernels, on raw addresses. LLVM lowers them for any processor.

Addresses are integers, so that one compiled kernel serves every number and type of columns.
"""

from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument

# Doubles in the processor's widest register; eight of those must fit with room to spare.
LANES = 8 if binding.get_host_cpu_features().get("avx512f") else 4

_DOUBLE, _INT = ir.DoubleType(), ir.IntType(32)
_FAST = ("contract", "reassoc", "nsz")


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float64x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_DOUBLE, vector.lanes))


def _at(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    """Return a pointer to a `kind` that lies `index` doubles after `address`."""
    first = builder.inttoptr(address, _DOUBLE.as_pointer())
    return builder.bitcast(builder.gep(first, [index]), kind.as_pointer())


def _pack(builder: Any, scalars: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(_DOUBLE, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _INT(lane))
    return vector


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """Return `address` as a pointer for `numba.carray`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.intp), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch the cache line at `address`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        line = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [line, _INT(0), _INT(3), _INT(1)])

    return types.void(types.intp), build


@intrinsic(prefer_literal=True)
def load(_: Any, address: Any, index: Any, lanes: Any) -> Any:
    """Return `lanes` consecutive doubles."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(_DOUBLE, lanes.literal_value)
        return builder.load(_at(builder, args[0], args[1], kind), align=8)

    return _Vector(lanes.literal_value)(types.intp, types.intp, lanes), build


@intrinsic
def store(_: Any, address: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _at(builder, args[0], args[1], args[2].type), align=8)

    return types.void(types.intp, types.intp, vector), build


@intrinsic
def read(_: Any, address: Any, index: Any) -> Any:
    """Return one double."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_at(builder, args[0], args[1], _DOUBLE))

    return types.float64(types.intp, types.intp), build


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """Return `value` in every lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pack(builder, [args[0]] * lanes.literal_value)

    return _Vector(lanes.literal_value)(types.float64, lanes), build


@intrinsic
def gather(_: Any, address: Any, index: Any, step: Any) -> Any:
    """Return four doubles that lie `step` apart."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = [builder.add(args[1], builder.mul(args[2], args[2].type(k))) for k in range(4)]
        return _pack(builder, [builder.load(_at(builder, args[0], p, _DOUBLE)) for p in places])

    return _Vector(4)(types.intp, types.intp, types.intp), build


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(*args[:2], flags=_FAST), args[2], flags=_FAST)

    return a(a, b, c), build


@intrinsic
def scaled_gap(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return (a - b) * c, never reordered: it is exactly zero where a equals b."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        strict = ("nsz",)  # Numba adds its own fast-math flags where an instruction has none
        return builder.fmul(builder.fsub(*args[:2], flags=strict), args[2], flags=strict)

    return a(a, b, c), build


@intrinsic
def add_totals(_: Any, address: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add the sum of the lanes of each of four vectors to four consecutive doubles."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def fold(left: Any, right: Any) -> Any:
            """Return the sums of neighbouring lanes of `left` and then `right`."""
            n = left.type.count
            halves = (ir.VectorType(_INT, n)(list(range(odd, 2 * n, 2))) for odd in (0, 1))
            return builder.fadd(*(builder.shuffle_vector(left, right, half) for half in halves))

        totals = fold(fold(*args[2:4]), fold(*args[4:6]))
        if totals.type.count == 8:
            totals = fold(totals, totals)
        totals = builder.shuffle_vector(totals, totals, ir.VectorType(_INT, 4)([0, 1, 2, 3]))
        target = _at(builder, args[0], args[1], totals.type)
        builder.store(builder.fadd(builder.load(target, align=8), totals), target, align=8)

    return types.void(types.intp, types.intp, a, b, c, d), build
