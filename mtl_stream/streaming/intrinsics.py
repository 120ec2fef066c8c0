"""The three instructions that the summing kernels need and Numba lacks.

Addresses are integers, so that one compiled kernel serves every number and type of columns.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument

_INT, _FOUR = ir.IntType(32), ir.VectorType(ir.DoubleType(), 4)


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


@intrinsic
def add_four(_: Any, address: Any, factor: Any, values: Any) -> Any:
    """Add `factor` times a tuple of four doubles to the four at `address`, as one vector.

    Numba vectorises only loops, and separate additions slow a pass over many units by a tenth.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        factors = vector = _FOUR(ir.Undefined)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, args[2])):
            factors = builder.insert_element(factors, args[1], _INT(lane))
            vector = builder.insert_element(vector, value, _INT(lane))
        target = builder.inttoptr(args[0], _FOUR.as_pointer())
        total = builder.fadd(builder.load(target, align=8), builder.fmul(factors, vector))
        builder.store(total, target, align=8)

    return types.void(types.intp, types.float64, types.UniTuple(types.float64, 4)), build
