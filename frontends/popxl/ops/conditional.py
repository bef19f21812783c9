"""Branches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ipusim import graph as core
from ipusim.ops.control import If
from popxl import dtypes
from popxl.checks import check_in_graph
from popxl.context import gcg
from popxl.errors import OpError
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo, InputsDict, add_site, bind, checked_index
from popxl.ops.math.casts import cast
from popxl.tensor import Tensor


class ConditionalSiteInfo(CallSiteInfo):
    """The inputs are the condition, those of the then branch, and those of the else branch."""

    def __init__(self, node: core.Node, then_branch: Graph, else_branch: Graph, /) -> None:
        super().__init__(node, then_branch)
        self._else = else_branch

    @property
    def called_graph(self) -> tuple[Graph, Graph]:
        """The then branch and the else branch."""
        return self._graph, self._else

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Tell whether `inputs[idx]` feeds the then branch. Raises `IndexError` for 0, the condition."""
        if checked_index(idx, self._node.inputs, "input") == 0:
            raise IndexError("Input 0 is the condition, which belongs to neither branch.")
        return idx <= len(self._graph.inputs)

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the position in `inputs` of the value for input `idx` of the chosen branch."""
        branch = self._graph if then_branch else self._else
        return self._first_input(then_branch) + checked_index(idx, branch.inputs, "input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the position, within its branch, of the input that `inputs[idx]` feeds."""
        return idx - self._first_input(self.is_parent_index_in_then_branch(idx))

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the position in `outputs` of a branch's output `idx`, which is the same for both branches."""
        return super().graph_to_parent_output_index(idx)

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the position of the output that `outputs[idx]` holds, which is the same in both branches."""
        return super().parent_to_graph_output_index(idx)

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = True) -> None:
        """Raise `NotImplementedError`, because a branch cannot modify its inputs."""
        raise NotImplementedError("A branch cannot modify its inputs. Return the new value as an output instead.")

    def _first_input(self, then_branch: bool) -> int:
        return 1 if then_branch else 1 + len(self._graph.inputs)

    def _ends(self) -> list[tuple[list[core.Tensor], list[core.Tensor]]]:
        then, otherwise, node = self._graph._core, self._else._core, self._node
        inputs = [*then.inputs, *otherwise.inputs], node.inputs[1:]
        return [inputs, (then.outputs, node.outputs), (otherwise.outputs, node.outputs)]


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
) -> tuple[Tensor, ...]:
    """Call one of two graphs. Each replica follows its own `cond`, one element that is true unless it is 0."""
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """Like `conditional`, but return the site. Without `check_inputs`, only `Session` refuses a missing input."""
    check_in_graph(gcg(), cond=cond)
    if cond.nelms != 1:
        raise OpError(f"`cond` must be one boolean, but got {cond!r}. Reduce it to one element.")
    if by_ref := then_branch._by_ref_inputs | else_branch._by_ref_inputs:
        raise NotImplementedError(
            f"A branch cannot take inputs by reference, as {sorted(x.id for x in by_ref)} are. Return their new values."
        )
    results = [[(y.dtype.name, y.shape) for y in branch.outputs] for branch in (then_branch, else_branch)]
    if results[0] != results[1]:
        raise OpError(
            f"The branches must return the same number of outputs, of the same shapes and dtypes, but the then branch "
            f"returns {results[0]} and the else branch {results[1]}."
        )
    arguments = [
        *bind(then_branch, () if then_inputs is None else then_inputs, then_inputs_dict, check_inputs),
        *bind(else_branch, () if else_inputs is None else else_inputs, else_inputs_dict, check_inputs),
    ]
    condition = cond if cond.dtype == dtypes.bool else cast(cond, dtypes.bool)
    node = add_site(If(then_branch._core, else_branch._core), [condition._core, *arguments], then_branch)
    return ConditionalSiteInfo(node, then_branch, else_branch)
