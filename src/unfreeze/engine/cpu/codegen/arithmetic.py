"""The LLVM instructions for the basic scalar functions and for size expressions. No fast-math flag is ever set."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from unfreeze._util.errors import EngineError
from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import DType
from unfreeze.core.sizes import Atom, Call, Size
from unfreeze.engine.compiler.ir.scalar_math import C_LIBRARY, LARGEST_ANGLE
from unfreeze.engine.cpu.codegen import words
from unfreeze.engine.cpu.codegen.builder import Builder, Register, constant, mangled, scalar_type

# For floats, signed integers, and unsigned integers or bools.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "greater": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "greater_equal": ("fcmp oge", "icmp sge", "icmp uge"),
    "logical_and": ("", "", "and"),
    "logical_or": ("", "", "or"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "copysign": "copysign", "multiply_add": "fmuladd", "abs": "fabs"}
_INTRINSICS |= {"round": "rint", "bitwise_count": "ctpop"}
_C_LIBRARY = {"power": "pow"} | {name: name for name in C_LIBRARY}


def apply(code: Builder, function: str, args: Sequence[Register], source: DType, result: DType) -> Register:
    """`source` is the dtype of the first argument."""
    x = args[0]
    if function == "remainder" and x.scalar == "float":
        return _float_remainder(code, x, args[1])
    if function == "hypot" and x.scalar == "float":  # Windows has no `hypotf`, and in float64 no square overflows
        return _float_hypot(code, x, args[1])
    if function in _BINARY:
        return code.binary(_BINARY[function][{"f": 0, "i": 1}.get(source.kind, 2)], x, args[1])
    if function in _C_LIBRARY:
        name = _C_LIBRARY[function] + ("f" if x.scalar == "float" else "")
        lanes = [code.call(name, x.scalar, 1, *(code.lane(arg, lane) for arg in args)) for lane in range(x.lanes)]
        return lanes[0] if x.lanes == 1 else code.gather_lanes(lanes)
    match function:
        case "where":
            return code.select(*args)
        case "cast":
            return cast(code, x, source, result)
        case "widen_pairs":
            return words.widen_pairs(code, x)
        case "subtract_from_pairs":
            return words.subtract_from_pairs(code, *args)
        case "bitcast":
            return code.convert("bitcast", x, scalar_type(result))
        case "logical_not":
            return code.binary("xor", x, constant("i1", 1, x.lanes))
        case "negative" if source.kind == "f":
            return code.value(x.scalar, x.lanes, f"fneg {x}")
        case "negative":
            return code.binary("sub", constant(x.scalar, 0, x.lanes), x)
        case "abs" if source.kind != "f":
            return x if source.kind == "u" else code.intrinsic("abs", x, constant("i1", 0))
    return code.intrinsic(_INTRINSICS[function], *args)


def _in_any_lane(code: Builder, flags: Register) -> Register:
    return flags if flags.lanes == 1 else code.call(f"llvm.vector.reduce.or.{mangled(flags)}", "i1", 1, flags)


def for_any_angle(code: Builder, function: str, x: Register, quick: Register) -> Register:
    """`quick`, but from the C library in the lanes whose angle is too large for it."""
    result = code.variable(quick)
    hard = code.binary("fcmp ogt", code.intrinsic("fabs", x), constant("float", LARGEST_ANGLE, x.lanes))
    with code.when(_in_any_lane(code, hard)):
        code.store(code.select(hard, apply(code, function, [x], dtypes.FLOAT32, dtypes.FLOAT32), quick), result)
    return code.load("float", x.lanes, result)


def _float_hypot(code: Builder, *sides: Register) -> Register:
    infinity = constant("float", math.inf, sides[0].lanes)
    wide = [code.convert("fpext", side, "double") for side in sides]
    length = code.intrinsic("sqrt", code.binary("fadd", *(code.binary("fmul", side, side) for side in wide)))
    is_infinite = code.binary(
        "or", *(code.binary("fcmp oeq", code.intrinsic("fabs", side), infinity) for side in sides)
    )
    return code.select(is_infinite, infinity, code.convert("fptrunc", length, "float"))  # even beside a NaN


def _float_remainder(code: Builder, x: Register, y: Register) -> Register:
    """Exact in float64 while the quotient is below 2**24. Only other cases pay for the C library."""
    wide_x, wide_y = (code.convert("fpext", item, "double") for item in (x, y))
    quotient = code.intrinsic("trunc", code.binary("fdiv", wide_x, wide_y))
    rest = code.convert("fptrunc", code.binary("fsub", wide_x, code.binary("fmul", quotient, wide_y)), "float")
    result = code.variable(code.intrinsic("copysign", rest, x))
    too_large = code.binary("fcmp ogt", code.intrinsic("fabs", quotient), constant("double", 2**24, x.lanes))
    # A NaN is right too, unless it came of an infinite divisor.
    hard = code.binary(
        "or", too_large, code.binary("fcmp oeq", code.intrinsic("fabs", y), constant("float", math.inf, x.lanes))
    )
    hard = code.binary("and", hard, code.binary("fcmp one", y, constant("float", 0, x.lanes)))
    with code.when(_in_any_lane(code, hard)):
        code.store(code.binary("frem", x, y), result)
    return code.load("float", x.lanes, result)


def cast(code: Builder, x: Register, source: DType, result: DType) -> Register:
    scalar = scalar_type(result)
    if scalar == x.scalar:
        return x
    if result.kind == "b":
        return code.binary("fcmp une" if source.kind == "f" else "icmp ne", x, constant(x.scalar, 0, x.lanes))
    widens = result.itemsize > source.itemsize or source.kind == "b"
    if source.kind != "f":
        signed = source.kind == "i"
        to_integer = ("sext" if signed else "zext") if widens else "trunc"
        return code.convert(("sitofp" if signed else "uitofp") if result.kind == "f" else to_integer, x, scalar)
    if result.kind == "f":
        return code.convert("fpext" if widens else "fptrunc", x, scalar)
    if result.itemsize < 4:  # LLVM would saturate lane by lane
        low, high = (constant(x.scalar, limit, x.lanes) for limit in dtypes.integer_limits(result))
        if result.kind == "i":
            x = code.select(code.binary("fcmp ord", x, x), x, constant(x.scalar, 0, x.lanes))
        x = code.select(code.binary("fcmp ogt", x, low), x, low)
        x = code.select(code.binary("fcmp olt", x, high), x, high)
        return code.convert("trunc", code.convert("fptosi", x, "i32"), scalar)
    name = f"llvm.fpto{'s' if result.kind == 'i' else 'u'}i.sat.{mangled(x._replace(scalar=scalar))}.{mangled(x)}"
    return code.call(name, scalar, x.lanes, x)


def float16_cast(code: Builder, x: Register) -> Register:
    """Between float32 and the bits of float16, on a processor that has an instruction for it."""
    if x.scalar == "float":
        return code.convert("bitcast", code.convert("fptrunc", x, "half"), "i16")
    return code.convert("fpext", code.convert("bitcast", x, "half"), "float")


def polynomial(code: Builder, size: Size, lanes: int, atom_value: Callable[[Atom], Register]) -> Register:
    parts = []
    for monomial, coefficient in sizes.terms(size):
        factors = [atom_value(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(constant("i64", (coefficient + 2**63) % 2**64 - 2**63, lanes))
        parts.append(functools.reduce(functools.partial(code.binary, "mul"), factors))
    return functools.reduce(functools.partial(code.binary, "add"), parts) if parts else constant("i64", 0, lanes)


def reciprocal(code: Builder, divisor: Register) -> Register:
    """`(2**64 - 1) // divisor`, with which two multiplications do the work of a division."""
    return code.opaque(code.binary("udiv", constant("i64", -1), code.intrinsic("smax", divisor, constant("i64", 1))))


def _quotient(code: Builder, dividend: Register, divisor: Register, reciprocal: Register | None) -> Register:
    if reciprocal is None:
        return code.binary("udiv", dividend, divisor)
    # Hidden at both ends, or LLVM's loop passes make a 128-bit division of it, which calls a library that is not there.
    factors = code.opaque(dividend), reciprocal
    product = code.binary("mul", *(code.convert("zext", factor, "i128") for factor in factors))
    estimate = code.opaque(code.convert("trunc", code.binary("lshr", product, constant("i128", 64)), "i64"))
    is_low = code.binary("icmp uge", code.binary("sub", dividend, code.binary("mul", estimate, divisor)), divisor)
    return code.binary("add", estimate, code.convert("zext", is_low, "i64"))  # the estimate is at most 1 too low


def size_call(code: Builder, call: Call, args: Sequence[Register], reciprocal: Register | None = None) -> Register:
    if call.function != "floordiv":
        return code.intrinsic({"min": "smin", "max": "smax"}[call.function], *args)
    if isinstance(call.args[1], int) and call.args[1] >= 2**63:  # it could wrap round to 0
        raise EngineError(f"expected sizes and strides that fit in 64 bits, got {call.args[1]}")
    dividend, lanes = args[0], args[0].lanes
    divisor = args[1] if isinstance(call.args[1], int) else code.intrinsic("smax", args[1], constant("i64", 1, lanes))
    if call.nonnegative:
        return _quotient(code, dividend, divisor, reciprocal)
    # floor(a / b) is ~(~a / b) for a negative a.
    flip = code.binary("ashr", dividend, constant("i64", 63, lanes))
    return code.binary("xor", _quotient(code, code.binary("xor", dividend, flip), divisor, reciprocal), flip)
