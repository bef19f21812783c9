"""Likely mistakes in how a program uses its replicas, judged by the facts of one run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ipusim.engine.rows import Sharing
from ipusim.ops.collective import Collective, ReduceScatter
from ipusim.ops.convolution import Conv, ConvTranspose
from ipusim.ops.dynamic import DynamicSlice, DynamicWrite
from ipusim.ops.elementwise import Add, Cast, Div, Masked, Mul, Neg, Sub, Where
from ipusim.ops.gather import Addressed
from ipusim.ops.matmul import MatMul
from ipusim.ops.random import ScaleKept, StochasticRound
from ipusim.ops.reduction import ReduceMean
from ipusim.ops.shape import BroadcastTo, ReduceSum, Reshape, Transpose
from ipusim.ops.slicing import Concat, Slice, UpdateSlice
from ipusim.ops.transfer import HostStore, IpuCopy
from ipusim.program import Instruction
from ipusim.wording import first_few
from poprep.tracing.facts import Fact, FactFlow, Partial, is_sum, split_group
from poprep.tracing.findings import Finding, Kind
from poprep.tracing.outline import Outline
from poprep.tracing.points import code_at, spelled
from poprep.tracing.record import Record
from poprep_collectives import Operator

_PRODUCTS = (MatMul, Conv, ConvTranspose)
_LINEAR = (
    *(Add, Sub, Mul, Div, Neg, Cast, Masked, Where, ScaleKept, StochasticRound, ReduceSum, ReduceMean, *_PRODUCTS),
    *(Reshape, Transpose, BroadcastTo, Slice, UpdateSlice, Concat, Addressed, DynamicSlice, DynamicWrite),
    *(IpuCopy, HostStore),
)
"""A sum over replicas may as well come after these."""


def likely_mistakes(outline: Outline, record: Record) -> list[Finding]:
    """Return one finding for each line and kind. A run that not all replicas made gives none."""
    if record.replicas == 1 or not record.digests.any(1).all():
        return []
    rules = _Rules(outline, record)
    rules.run()
    return rules.finish()


class _Rules(FactFlow):
    def __init__(self, outline: Outline, record: Record) -> None:
        super().__init__(outline, record)
        self._found: dict[Any, Finding] = {}
        self._has_diverged = False
        """Replicas of one model have come apart. All that follows would look wrong too, so it is not reported."""
        self._used: set[str | int] = set()
        """The variables that the forward pass reads: the weights, as opposed to accumulators and optimizer state."""
        self._by_operator: dict[Operator, dict[str, Instruction]] = defaultdict(dict)
        collectives = [x for x in outline.region.walk() if is_sum(x) and x.site.part == "backward"]
        self._summed_backward = {replace(x.site, part="forward", stage=None, phase=None) for x in collectives}

    def check(self, instruction: Instruction, inputs: list[Fact], result: Fact) -> Fact:
        if result.data and not result.is_gradient and not any(x.sums for x in inputs if x.data and result.is_shard):
            self._used.update(*(x.weights for x in inputs))
        if is_sum(instruction):
            self._check_second_sum(instruction, inputs[0])
        if result.data and not result.is_gradient:
            result = self._check_noise(instruction, inputs, result)
        return replace(result, partial=self._partial(instruction, inputs, result))

    def stored(self, key: str | int, fact: Fact) -> None:
        if key not in self._used or not (fact.is_gradient or fact.sums) or not fact.maker:
            return
        variable, first = self.outline.variables[key], self.first[key]
        holders = Sharing.of(variable.grouping.group_of)
        for reduction in fact.sums:
            op = cast(Any, reduction.op)
            if reduction.site.part == "forward":  # The optimizers of PopART and PopTorch choose for themselves.
                self._by_operator[op.operator][variable.name] = reduction
            mixed = split_group(Sharing.of(op.grouping.group_of), first.equal.join(holders))
            deals_parts = isinstance(op, ReduceScatter) and not op.sharding
            if mixed is not None and split_group(_groups(reduction), first.equal) is not None and not deals_parts:
                evidence = (
                    f"It mixes the gradients of {spelled(mixed)}, which hold different values of {variable.name!r}."
                )
                return self._report("gradient group", reduction, mixed, evidence)
        apart = split_group(holders, fact.equal)
        if apart is None or split_group(holders, first.equal) is not None or self._has_diverged:
            return
        if fact.partial:
            return self._report_partial(fact.partial, f"the update of {variable.name!r}")
        reached = spelled(_members(_groups(fact.sums[-1]), apart[0])) if fact.sums else ""
        cause = f"This reduces it only over {reached}." if reached else "It is not reduced at all."
        evidence = f"{variable.name!r} is one weight on {spelled(apart)}, but they update it with different gradients."
        self._report("gradient group", fact.sums[-1] if fact.sums else fact.maker, apart, f"{evidence} {cause}")

    def finish(self) -> list[Finding]:
        """Return the findings, once all weights' reductions can be compared."""
        fewer, more = sorted((self._by_operator[x] for x in (Operator.ADD, Operator.MEAN)), key=len)
        for name, reduction in fewer.items():
            if name not in more and (others := [x for x, y in more.items() if _groups(y) is _groups(reduction)]):
                own, usual = ("sum", "mean") if cast(Any, reduction.op).operator is Operator.ADD else ("mean", "sum")
                group = _members(_groups(reduction), 0)
                evidence = (
                    f"{name!r} is updated with the {own} of the gradients of {spelled(group)}, but "
                    f"{first_few(map(repr, others), 3)} with their {usual}."
                )
                self._report("sum or mean", reduction, group, evidence)
        return list(self._found.values())

    def _partial(self, instruction: Instruction, inputs: list[Fact], result: Fact) -> Partial | None:
        """Return what is left to sum in the op's result, and report an op that needed the sum first."""
        op = instruction.op
        made = _partial_product(instruction, inputs) if isinstance(op, _PRODUCTS) else None
        if not (partial := next((x.partial for x in inputs if x.partial), None)):
            return made
        if isinstance(op, Collective):
            if op.grouping.size == 1 or getattr(op, "operator", None) is Operator.LOCAL:
                return partial
            is_done = not is_sum(instruction) or _completes(_groups(instruction), partial)
            return (
                None
                if is_done
                else replace(partial, reduction=partial.reduction if result.is_gradient else instruction)
            )
        whole = [x for x in inputs if not x.partial and split_group(partial.peers, x.equal) is None]
        is_counted_often = isinstance(op, Add | Sub) and any(x.data or x.weights for x in whole)
        is_linear = isinstance(op, _LINEAR) and not is_counted_often and not _multiplies_terms(instruction, inputs)
        # A backward pass is linear in its gradients, so only a weight that is cut needs the sum.
        if made or not (is_linear or result.is_gradient):
            self._report_partial(partial, str(instruction))
            return None
        return partial

    def _report_partial(self, partial: Partial, reader: str) -> None:
        if self._has_diverged or (peers := split_group(partial.peers, partial.terms)) is None:
            return
        self._has_diverged = True
        terms = f"{spelled(peers).capitalize()} have the same data and different parts of a weight"
        if partial.reduction:
            summed = spelled(_members(_groups(partial.reduction), peers[0]))
            evidence = f"{terms}, so each has one term of {partial.product}. This reduces over {summed} instead."
        else:
            evidence = f"{terms}, so each has one term of this product. Nothing sums them before {reader}."
        self._report("partial product", partial.reduction or partial.product, peers, evidence)

    def _check_second_sum(self, instruction: Instruction, x: Fact) -> None:
        """The backward pass of a sum is rightly another sum, so only what the user wrote is checked."""
        groups = _groups(instruction)
        earlier = next((other for other in x.sums if _groups(other) is groups), None)
        is_users = instruction.site.part == "forward" and cast(Any, instruction.op).operator is Operator.ADD
        if is_users and earlier and not x.is_shard and split_group(groups, x.equal) is None:
            group = _members(groups, 0)
            evidence = f"{spelled(group).capitalize()} hold one sum from {earlier}. This multiplies it by {len(group)}."
            self._report("summed twice", instruction, group, evidence)

    def _check_noise(self, instruction: Instruction, inputs: list[Fact], result: Fact) -> Fact:
        """Look at an op that applies random numbers to data."""
        operands = list(zip(inputs, instruction.inputs))
        noise = next((x for x, slot in operands if x.noise and not x.weights and slot.type.size > 1), None)
        if not noise:
            return result
        x = next(x for x in inputs if x.data)
        assert noise.noise and x.data
        if (same := split_group(noise.equal, x.data)) is not None and len(set(x.equal.row_of[same])) > 1:
            evidence = (
                f"{spelled(same).capitalize()} get the same numbers for different samples. Give each its own seed."
            )
            self._report("equal masks", noise.noise, same, evidence)
        if split_group(x.data, x.equal) is not None:
            return result
        for reduction in x.sums:
            # If a sum's backward pass sums too, its members are free to go on differently.
            is_free = replace(reduction.site, stage=None, phase=None, recompute=False) in self._summed_backward
            apart = split_group(_groups(reduction).join(x.data), noise.equal)
            if apart is not None and not (is_free or self._has_diverged):
                self._has_diverged = True
                evidence = f"{spelled(apart).capitalize()} hold equal values from {reduction}, and differ from here on."
                self._report("unequal masks", noise.noise, apart, evidence)
        return replace(result, data=x.data.join(noise.equal))

    def _report(self, kind: Kind, instruction: Instruction, replicas: np.ndarray, evidence: str) -> None:
        site = instruction.site
        place = self.record.run, 1, instruction.op.name, site, code_at(site), tuple(replicas.tolist())
        self._found.setdefault((kind, site.source), Finding(*place, kind, evidence))


def _partial_product(product: Instruction, inputs: list[Fact]) -> Partial | None:
    """Where replicas with the same data differ in both the activation and the weight, the inner axis is cut."""
    for x, weight in (inputs, inputs[::-1]):
        if x.data and weight.weights and split_group(x.data, x.equal) is not None:
            is_cut_alike = split_group(x.data.join(weight.equal), x.equal) is None
            return Partial(product, x.data, x.equal) if is_cut_alike else None
    return None


def _multiplies_terms(instruction: Instruction, inputs: list[Fact]) -> bool:
    if isinstance(instruction.op, Div):
        return bool(inputs[1].partial)
    return isinstance(instruction.op, (Mul, *_PRODUCTS)) and all(x.partial for x in inputs)


def _completes(groups: Sharing, partial: Partial) -> bool:
    """Tell whether each replica's group holds all the terms that its peers have."""

    def terms_within(sets: Sharing) -> np.ndarray:
        return np.bincount(sets.row_of[sets.join(partial.terms).first])[sets.row_of]

    return bool((terms_within(groups.join(partial.peers)) == terms_within(partial.peers)).all())


def _groups(collective: Instruction) -> Sharing:
    return Sharing.of(cast(Collective, collective.op).grouping.group_of)


def _members(groups: Sharing, replica: int) -> np.ndarray:
    return np.flatnonzero(groups.row_of == groups.row_of[replica])
