"""`poptorch.custom_op`: an op by its name, which is a user's class or one that PopART or PopTorch registers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ipusim.op import as_tuple
from poprep.compiler.custom import CustomOp, user_ops
from poptorch._cpu import computed
from poptorch._recording.recorder import active
from poptorch.poptorch_core import Error

_POPTORCH_OPS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("poptorch.custom_ops", "FastGatherLastDim"): lambda x, index, axis=-1: x.gather(axis, index.long()),
}


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """Apply the `poprep.CustomOp` whose class has this name, or else PopART's op of this name, domain and version.

    It returns as many results as there are `example_outputs`. Outside an executor, PopART's ops return those examples.
    """
    attributes, wanted, outputs = dict(attributes or {}), len(example_outputs), None
    if name in user_ops():
        outputs = _user_op(name, user_ops()[name](**attributes), inputs)
    elif function := _POPTORCH_OPS.get((domain, name)):
        outputs = [function(*inputs, **attributes)]
    elif recorder := active.get():
        from poptorch._recording.onnx_op import record_onnx_op  # Loading ONNX takes time, and few models need it.

        if (outputs := record_onnx_op(recorder, name, domain, domain_version, attributes, inputs, wanted)) is None:
            cause = "It has no Python definition, and `poprep stub-library` stands in only for its library."
            recorder.unsupported[f"The custom op {domain}.{name} {recorder.describe_caller()}. {cause}"] = None
    if outputs is None:
        return list(example_outputs)
    if len(outputs) < wanted:
        raise Error(f"{name} has {len(outputs)} outputs, but {wanted} example_outputs were given.")
    return outputs[:wanted]


def _user_op(name: str, op: CustomOp, inputs: Sequence[Tensor]) -> list[Tensor]:
    """An op that only says which other ops it is made of gets its types and its gradient from those."""
    has_own_gradient = op._defines("grad") or op._defines("backward") or not op.differentiable
    if (recorder := active.get()) and op._defines("expand") and not has_own_gradient:
        return list(as_tuple(recorder.emit(name, op.expand, *inputs)))
    return computed(name, op, *inputs)
