"""Rounding float32 to the values of float16, as one compiled loop.

Every float16 op ends with it. NumPy's cast takes 4 ns an element and the same steps as ufuncs take 1 ns, several times
the cost of most ops; this loop takes about 0.1 ns. It uses only exact float32 arithmetic, so any CPU gives these bits.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir

from ipusim.formats import HALF_MAX

_LANES = 16
_SIZE = ir.IntType(64)
_FLOAT = ir.FloatType()


@cache
def compiled_rounding() -> Callable[[int, int, int, float], None]:
    """Return `round(source address, target address, count, what a finite overflow becomes)`. It releases the GIL."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module())), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_float)
    function: Any = signature(engine.get_function_address("round_to_half"))
    function.engine = engine  # It owns the machine code.
    return function


def _module() -> ir.Module:
    module = ir.Module()
    pointer = _FLOAT.as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, pointer, _SIZE, _FLOAT]), "round_to_half")
    source, target, count, overflow = function.args
    code, done = ir.IRBuilder(function.append_basic_block()), _SIZE(0)
    for lanes in (_LANES, 1):  # Whole vectors, then what is left.
        before, (test, body, after) = code.block, (function.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index = code.phi(_SIZE)
        following = code.add(index, _SIZE(lanes))
        index.add_incoming(done, before)
        index.add_incoming(following, body)
        code.cbranch(code.icmp_signed("<=", following, count), body, after)
        code.position_at_end(body)
        vector = ir.VectorType(_FLOAT, lanes).as_pointer()
        read, write = (code.bitcast(code.gep(base, [index]), vector) for base in (source, target))
        code.store(_rounded(code, code.load(read, align=4), overflow), write, align=4)
        code.branch(test)
        code.position_at_end(after)
        done = index
    code.ret_void()
    return module


def _rounded(code: ir.IRBuilder, x: ir.Value, overflow: ir.Value) -> ir.Value:
    floats, lanes = x.type, x.type.count
    words = ir.VectorType(ir.IntType(32), lanes)

    def masked(mask: int) -> ir.Value:
        return code.and_(code.bitcast(x, words), words([mask] * lanes))

    def number(value: float) -> ir.Value:
        return floats([value] * lanes)

    magnitude, binade = (code.bitcast(masked(mask), floats) for mask in (0x7FFFFFFF, 0x7F800000))
    binade = code.select(code.fcmp_ordered(">", binade, number(2.0**-14)), binade, number(2.0**-14))  # Subnormals.
    binade = code.select(code.fcmp_ordered("<", binade, number(2.0**15)), binade, number(2.0**15))
    # Adding 2**13 times the binade leaves float16's 10 bits of mantissa, so float32's own rounding does the work.
    shift = code.fmul(binade, number(2.0**13))
    rounded = code.fsub(code.fadd(magnitude, shift), shift)
    beyond = code.fcmp_ordered(">", rounded, number(HALF_MAX))
    finite = code.fcmp_ordered("<", magnitude, number(math.inf))
    first = code.insert_element(number(0.0), overflow, _SIZE(0))
    rounded = code.select(code.and_(beyond, finite), code.shuffle_vector(first, first, words([0] * lanes)), rounded)
    return code.bitcast(code.or_(code.bitcast(rounded, words), masked(-0x80000000)), floats)
