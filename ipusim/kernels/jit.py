"""Writing and compiling small LLVM functions."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from llvmlite import binding, ir

SIZE = ir.IntType(64)
FLOAT = ir.FloatType()
FLOATS = FLOAT.as_pointer()
SIZES = SIZE.as_pointer()
WORD = ir.IntType(32)
OBJECT = ir.IntType(8).as_pointer()
"""A parameter that takes a Python object."""
CACHE_LINE = 16
"""In floats."""

_C_TYPES: dict[ir.Type, Any] = {SIZE: ctypes.c_int64, FLOAT: ctypes.c_float, OBJECT: ctypes.py_object}
_compiling = threading.Lock()
_serials = itertools.count()


class Function(ir.IRBuilder):
    """One function that returns nothing, under construction."""

    assumes_finite = False
    """Rounding may take short cuts that turn an overflow or an infinity into any value that is not finite."""

    def __init__(self, *parameters: ir.Type) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), f"kernel_{next(_serials)}")
        super().__init__(function.append_basic_block())
        self.arguments = function.args

    @contextmanager
    def loop(
        self, start: Any, stop: Any, step: int = 1, carried: Sequence[Any] = ()
    ) -> Iterator[tuple[Any, list[Any]]]:
        """Run the block for each index at which a whole step fits before `stop`.

        The block replaces the items of the list to carry values on. Afterwards the list holds the last ones.
        """
        before, (test, body, after) = self.block, (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index, *current = phis = [self.phi(value.type) for value in (start, *carried)]
        following = self.add(index, SIZE(step))
        self.cbranch(self.icmp_signed("<=", following, stop), body, after)
        self.position_at_end(body)
        values = list(current)
        yield index, values
        for phi, first, later in zip(phis, (start, *carried), (following, *values)):
            phi.add_incoming(first, before)
            phi.add_incoming(later, self.block)
        self.branch(test)
        self.position_at_end(after)
        values[:] = current

    @contextmanager
    def pieces(self, start: Any, stop: Any, length: Any) -> Iterator[tuple[Any, Any]]:
        """Run the block with the start and stop of each piece of a range. The last one may be short."""
        count = self.sdiv(self.add(self.sub(stop, start), self.sub(length, SIZE(1))), length)
        with self.loop(SIZE(0), count) as (index, _):
            first = self.add(start, self.mul(index, length))
            yield first, self.least(self.add(first, length), stop)

    @contextmanager
    def while_below(self, value: Callable[[], Any], bound: Any) -> Iterator[Any]:
        """`value` emits the number that is found anew before each run of the block."""
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(self.icmp_signed("<", current := value(), bound), body, after)
        self.position_at_end(body)
        yield current
        self.branch(test)
        self.position_at_end(after)

    def least(self, a: Any, b: Any) -> Any:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def item(self, base: Any, index: Any) -> Any:
        return self.load(self.gep(base, [index]))

    def entry(self, table: Any, row: Any, column: int = 0, columns: int = 1) -> Any:
        """Read a table of int64, whose address is given as a number."""
        return self.item(self.inttoptr(table, SIZES), self.add(self.mul(row, SIZE(columns)), SIZE(column)))

    def mask(self, count: Any, lanes: int) -> Any:
        """True in the first `count` lanes. The count may be negative, or more than there are."""
        bound = self.splat(self.trunc(self.least(count, SIZE(lanes)), WORD), lanes)
        return self.icmp_signed("<", bound.type(list(range(lanes))), bound)

    def read(self, base: Any, offset: Any, lanes: int, mask: Any = None) -> Any:
        """Lanes outside `mask` are 0, and their memory is not touched."""
        vector = ir.VectorType(FLOAT, lanes)
        address = self.bitcast(self.gep(base, [offset]), vector.as_pointer())
        if mask is None:
            return self.load(address, align=4)
        return self.intrinsic(f"masked.load.v{lanes}f32.p0", vector, address, WORD(4), mask, vector(None))

    def write(self, vector: Any, base: Any, offset: Any, mask: Any = None) -> None:
        address = self.bitcast(self.gep(base, [offset]), vector.type.as_pointer())
        if mask is None:
            self.store(vector, address, align=4)
            return
        lanes = vector.type.count
        with self.if_else(self.extract_element(mask, WORD(lanes - 1))) as (whole, part):
            with whole:  # On some CPUs a masked store takes dozens of cycles.
                self.store(vector, address, align=4)
            with part:
                self.intrinsic(f"masked.store.v{lanes}f32.p0", ir.VoidType(), vector, address, WORD(4), mask)

    def scratch(self, floats: int) -> Any:
        """Memory on the stack, at the start of a cache line."""
        memory = self.alloca(FLOAT, SIZE(floats))
        memory.align = 4 * CACHE_LINE
        return memory

    def prefetch(self, base: Any, offset: Any) -> None:
        self.intrinsic("prefetch.p0", ir.VoidType(), self.gep(base, [offset]), WORD(0), WORD(3), WORD(1))

    def splat(self, scalar: Any, lanes: int) -> Any:
        first = self.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, SIZE(0))
        return self.shuffle(first, first, [0] * lanes)

    def shuffle(self, a: Any, b: Any, order: Sequence[int]) -> Any:
        """Pick lanes of `a` followed by `b`."""
        return self.shuffle_vector(a, b, ir.VectorType(WORD, len(order))(list(order)))

    def transposed(self, square: list[Any]) -> list[Any]:
        """First each 4 x 4 block, then the square of blocks, because CPUs shuffle fastest within four lanes."""
        blocks = [self._interleaved(square[first : first + 4], 1) for first in range(0, len(square), 4)]
        turned = [self._interleaved(list(vectors), 4) for vectors in zip(*blocks)]
        return [vector for vectors in zip(*turned) for vector in vectors]

    def _interleaved(self, vectors: list[Any], unit: int) -> list[Any]:
        """Transpose the squares that lie side by side in the vectors. Their elements are `unit` lanes wide."""
        count, lanes = len(vectors), vectors[0].type.count
        places = list(itertools.product(range(0, lanes, count * unit), range(count), range(unit)))
        low = [first + element // 2 * unit + lane + element % 2 * lanes for first, element, lane in places]
        high = [lane + count * unit // 2 for lane in low]
        for _ in range(count.bit_length() - 1):
            vectors = [
                self.shuffle(*pair, order) for pair in zip(vectors, vectors[count // 2 :]) for order in (low, high)
            ]
        return vectors

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        """`a * b + c`, rounded once where the CPU can."""
        return self.intrinsic(f"fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def intrinsic(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        name = f"llvm.{name}"
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.call(self.module.globals[name], arguments)

    def compile(self) -> Any:
        """Return a callable that takes addresses for pointers. Only its machine code stays in memory."""
        self.ret_void()
        machine, engine = _toolchain()
        with binding.create_context() as context, binding.parse_assembly(str(self.module), context) as module:
            engine.add_object_file(binding.ObjectFileRef.from_data(machine.emit_object(module)))
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *(_C_TYPES.get(x.type, ctypes.c_void_p) for x in self.arguments))
        return signature(engine.get_function_address(self.function.name))


@cache
def _toolchain() -> tuple[Any, Any]:
    """One code generator and one loader serve all kernels: a generator's tables take most of a megabyte."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    machine, loaders_own = (target.create_target_machine(cpu, features, jit=True) for _ in range(2))
    return machine, binding.create_mcjit_compiler(binding.parse_assembly(""), loaders_own)


def compiled_once(build: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a builder of kernels. The threads of the pool all ask at the same moment, and one compiles for them."""
    known = cache(build)

    @cache
    @wraps(build)
    def kernel(*variant: Hashable) -> Any:
        with _compiling:
            return known(*variant)

    return kernel


def vector_lanes() -> int:
    """Floats in one of this CPU's vector registers."""
    features = binding.get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


@cache
def converts_halves() -> bool:
    """Tell whether this CPU has instructions that convert between float32 and float16."""
    return bool(binding.get_host_cpu_features().get("f16c"))
