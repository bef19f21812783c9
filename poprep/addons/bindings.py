"""The classes of a C++ module that adds ops to a PopXL graph. They take the same calls, and add Python ops."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ipusim.errors import popart_exception
from ipusim.graph import Tensor
from ipusim.op import OPS, as_tuple
from ipusim.types import check
from poprep.addons import cpp_modules, ops
from poprep.version import POPREP_VERSION
from poprep_collectives import Grouping, GroupingError

_KERNELS = {"RotaryPosEmbedOp": ("rotary_pos_embedx.cpp", "0882eb7da1128379", ops.RotaryHalves)}
"""For a C++ class of Llama 2 and Dolly: its kernel's file, the `kernel_digest` of that, and the op that equals it.

Other programs give the same names to another rotation, so only this very kernel is replaced.
"""


def stand_in(module: str, name: str) -> Any:
    """Return a stand-in for a name of the module. An op is looked up when it is added, so may be defined later."""
    if name == "sdk_version_hash":  # Programs keep their compiled ops for as long as this stays the same.
        return lambda: f"poprep-{POPREP_VERSION}"
    return _Params if name.endswith("Params") else _Binding(module, name)


def kernel_digest(path: Path) -> str:
    """A digest of a source file that ignores its line endings and other white space."""
    return hashlib.sha256(b"".join(path.read_bytes().split())).hexdigest()[:16]


class _Params(SimpleNamespace):
    """A C++ struct of attributes, such as `LeakyReluParams(alpha=0.1)`."""

    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(_positional=values, **named)


class _Binding:
    """The C++ class of an op."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    def createOpInGraph(
        self, graph: Any, inputs: Mapping[int, str], outputs: Mapping[int, str], *values: Any, **named: Any
    ) -> Any:
        """The remaining arguments are the op's attributes, or a struct of them, and then `settings`."""
        if (settings := named.pop("settings", None)) is None:
            values, settings = values[:-1], values[-1]
        if struct := next((x for x in (*values, *named.values()) if isinstance(x, _Params)), None):
            named = dict(vars(struct))
            values = named.pop("_positional")
        values, named = tuple(map(graph.unwrapped, values)), {key: graph.unwrapped(x) for key, x in named.items()}
        if self._module.startswith("popxl_addons.") and (make := _POPXL_ADDONS.get(self._module.rpartition(".")[2])):
            op, *constants = as_tuple(make(graph.unwrapped(graph.getTensor(inputs[0])), *values, **named))
            return graph.add_op(op, inputs, outputs, settings, *constants)
        kind = self._definition()
        return graph.add_op(kind(**self._attributes(kind, values, named)), inputs, outputs, settings)

    create_op_in_graph = createOpInGraph

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        raise popart_exception(
            f"{self._module}.{self._name} is C++ that needs the Poplar SDK. A poprep.CustomOp can stand in for a class "
            "with `createOpInGraph` or `create_op_in_graph`, but not for other code: replace this call with Python."
        )

    def _definition(self) -> type:
        stem = self._name.removesuffix("Op")
        named_alike = OPS.get(f"custom.{self._name}") or OPS.get(f"custom.{stem}")
        if op := cpp_modules.bound_in(self._module).get(self._name) or named_alike or self._known_kernel():
            return op
        raise popart_exception(
            f"{self._module}.{self._name} is an op written in C++, which needs the Poplar SDK. Define it in Python "
            f"before the graph is built, as `class {stem}(poprep.CustomOp)`, or call "
            f"`bind_to('{self._module}.{self._name}')` on a class of another name. See help(poprep.CustomOp)."
        )

    def _known_kernel(self) -> type | None:
        if self._name not in _KERNELS or self._module not in cpp_modules.sources:
            return None
        file, digest, op = _KERNELS[self._name]
        kernel = cpp_modules.sources[self._module].with_name(file)
        return op if kernel.is_file() and kernel_digest(kernel) == digest else None

    def _attributes(self, op: Any, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """A keyword names a field whatever its case and underscores: `rotaryDim` sets `rotary_dim`."""
        declared = {_spelling(field.name): field for field in fields(op) if field.init}
        keys = [*list(declared)[: len(values)], *map(_spelling, named)]
        needed = {key for key, field in declared.items() if field.default is field.default_factory is MISSING}
        if len(set(keys)) != len(values) + len(named) or not needed <= set(keys) <= declared.keys():
            given = [*map(repr, values), *(f"{key}={value!r}" for key, value in named.items())]
            raise popart_exception(
                f"{self._module}.{self._name} was given the attributes ({', '.join(given)}), but {op.__name__} has "
                f"the fields {[field.name for field in declared.values()]}. Declare one for each, in the same order."
            )
        return {declared[key].name: value for key, value in zip(keys, (*values, *named.values()))}


def _spelling(name: str) -> str:
    return name.replace("_", "").lower()


def _strided(x: Tensor, stride: int, size: int) -> Grouping:
    try:
        return Grouping.strided(cast(Any, x.graph.ir).owner.replication_factor, stride, size)
    except GroupingError as error:
        raise popart_exception(str(error)) from None


def _sparse_matmul(x: Tensor, nz: Sequence[float], cols: Sequence[int], rows: Sequence[int], output_cols: int) -> Any:
    values, columns, starts = np.array(nz, x.dtype), np.array(cols, np.int32), np.array(rows, np.int32)
    last = columns.max(initial=-1)
    check(last < output_cols, f"The sparse matrix has a column {last}, so output_cols must exceed that.")
    matrix = [x.graph.constant(part, f"{x.graph.name}/sparse") for part in (values, columns, starts)]
    return ops.SparseMatmul((len(starts) - 1, output_cols)), *matrix


_POPXL_ADDONS: dict[str, Callable[..., Any]] = {
    "crossentropysharded_binding": lambda x, group, availableMemoryProportion: ops.CrossEntropySharded(group),
    "crossentropysharded_wr_binding": lambda x, ipus: ops.CrossEntropyAcrossIpus(tuple(ipus)),
    "dense_sparse_matmul_impl": _sparse_matmul,
    "fp8_mse_scale_impl": lambda x, min_fp32_exp_index, format_span, quantisation_error: ops.Fp8Scale(
        min_fp32_exp_index, format_span, quantisation_error
    ),
    "grad_reduce_square_add_binding": lambda x: ops.GradReduceSquareAdd(),
    "group_quantize_decompress_binding": lambda x: ops.GroupQuantizeDecompress(),
    "layer_norm_distributed_binding": lambda x, epsilon, group: ops.LayerNormDistributed(group, epsilon),
    "linear_layout_impl": lambda x, bs: ops.LinearLayout(),
    "replicated_all_gather_strided_binding": lambda x, stride, groupSize: ops.AllGatherStrided(
        _strided(x, stride, groupSize)
    ),
    "replicated_all_reduce_TP_binding": lambda x, op, group, identicalInputs, identicalGradInputs: ops.AllReduceTP(
        group, op, identicalInputs, identicalGradInputs
    ),
    "replicated_all_reduce_strided_binding": lambda x, op, stride, groupSize, identicalInputs, identicalGradInputs: (
        ops.AllReduceStrided(_strided(x, stride, groupSize), op, identicalInputs, identicalGradInputs)
    ),
    "replicated_reduce_scatter_strided_binding": (
        lambda x, op, stride, groupSize, configureOutputForReplicatedTensorSharding: ops.ReduceScatterStrided(
            _strided(x, stride, groupSize), op, configureOutputForReplicatedTensorSharding
        )
    ),
    "rotary_pos_embed_binding": lambda x, rotaryDim: ops.RotaryPosEmbed(rotaryDim),
}
"""For each C++ module of popxl-addons: its op, and any constant inputs, from the first input and C++'s arguments."""
