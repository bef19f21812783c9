"""Writing and compiling small LLVM functions."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

SIZE = ir.IntType(64)
FLOAT = ir.FloatType()
FLOATS = FLOAT.as_pointer()

_C_TYPES: dict[ir.Type, Any] = {SIZE: ctypes.c_int64, FLOAT: ctypes.c_float, FLOATS: ctypes.c_void_p}


class Function(ir.IRBuilder):
    """One function that returns nothing, under construction."""

    def __init__(self, *parameters: ir.Type) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "kernel")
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

    def read(self, base: Any, offset: Any, lanes: int) -> Any:
        return self.load(self.bitcast(self.gep(base, [offset]), ir.VectorType(FLOAT, lanes).as_pointer()), align=4)

    def write(self, vector: Any, base: Any, offset: Any) -> None:
        self.store(vector, self.bitcast(self.gep(base, [offset]), vector.type.as_pointer()), align=4)

    def splat(self, scalar: Any, lanes: int) -> Any:
        first = self.insert_element(ir.VectorType(FLOAT, lanes)(None), scalar, SIZE(0))
        return self.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))

    def compile(self) -> Any:
        """Return a callable that takes addresses for pointers."""
        self.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self.module)), machine)
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *(_C_TYPES[argument.type] for argument in self.arguments))
        compiled: Any = signature(engine.get_function_address("kernel"))
        compiled.engine = engine  # It owns the machine code.
        return compiled


def vector_lanes() -> int:
    """Floats in one of this CPU's vector registers."""
    features = binding.get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4
