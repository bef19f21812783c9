"""The switches of PopART's graph rewrites. None of them changes a result, so they are only checked and recorded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx

from ipusim.errors import popart_exception
from popart.enums import PatternsLevel
from poprep.onnx.structure import all_nodes

_MANDATORY = frozenset(
    str.split("""
    AbsGradOp AllReduceToIdentity Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsGradOp ConvTranspose
    CosGradOp CoshOp DivArg0GradOp DivArg1GradOp ExpGradOp Expm1GradOp FmodArg0GradOp Log1pGradOp LogGradOp
    LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp PowArg0GradOp PowArg1GradOp
    RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp ScanToLoop SinGradOp SqrtGradOp
    SubtractArg1GradOp ZerosLikeOpPattern
    """)
)
_DEFAULT = _MANDATORY | frozenset(
    str.split("""
    ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InPlace InitAccumulate LambSerialisedWeight
    NegativeOneScale NlllWithSoftmaxGradDirect OpToIdentity PackedDataBlock PadSum PostNRepl PreUniRepl
    RemoveUnnecessaryLossGradCast SoftmaxGradDirect SplitGradOpToConcat SplitOp SumToAdd
    TransposeToIdentityOrReshapePattern UpsampleToResize
    """)
)
_ALL = _DEFAULT | frozenset(
    str.split("""
    LSTMOp Slice2SliceSubsample SplitGather TiedGather TiedGatherAccumulate UpdateInplacePrioritiesForIpu
    """)
)
_CHOICES = f"The patterns are {', '.join(sorted(_ALL))}."
_LEVELS: dict[PatternsLevel, frozenset[str]] = {
    PatternsLevel.NoPatterns: frozenset(),
    PatternsLevel.Minimal: _MANDATORY,
    PatternsLevel.Default: _DEFAULT,
    PatternsLevel.All: _ALL,
}


def _switch(name: str) -> Any:
    return property(
        lambda self: self.isPatternEnabled(name),
        lambda self, enable: self.enablePattern(name, enable),
        doc=f"Whether the rewrite {name} is on.",
    )


class Patterns:
    """The set of PopART's graph rewrites that are on, from a PatternsLevel or a list of names.

    poprep checks the names and that the mandatory ones are on. Its results do not depend on them.
    """

    __slots__ = ("_enabled", "_runtime_asserts")

    def __init__(
        self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default, *, patterns: Iterable[str] | None = None
    ) -> None:
        chosen = level if patterns is None else patterns
        self._enabled = set(_LEVELS[chosen] if isinstance(chosen, PatternsLevel) else map(_known, chosen))
        self._runtime_asserts = True

    InPlace = _switch("InPlace")
    MatMulLhsGradOp = _switch("MatMulLhsGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulRhsGradOp = _switch("MatMulRhsGradOp")
    MulArgGradOp = _switch("MulArgGradOp")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    OpToIdentity = _switch("OpToIdentity")
    PostNRepl = _switch("PostNRepl")
    PreUniRepl = _switch("PreUniRepl")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    SubtractArg1GradOp = _switch("SubtractArg1GradOp")

    def enablePattern(self, name: str, enable: bool, /) -> Patterns:
        """Switch one rewrite on or off, and return these Patterns. A mandatory one cannot be switched off."""
        if enable:
            self._enabled.add(_known(name))
        elif self._runtime_asserts and name in _MANDATORY:
            raise _mandatory(name)
        else:
            self._enabled.discard(_known(name))
        return self

    def isPatternEnabled(self, name: str, /) -> bool:
        """Tell whether a rewrite is on. Raise popart_exception for an unknown name."""
        return _known(name) in self._enabled

    def enableRuntimeAsserts(self, enable: bool, /) -> Patterns:
        """With False, allow mandatory rewrites to be off. Return these Patterns."""
        self._runtime_asserts = enable
        return self

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))

    def _check(self, model: onnx.ModelProto) -> None:
        if self._runtime_asserts and (missing := _MANDATORY - self._enabled):
            raise _mandatory(min(missing))
        marks = [mark for node in all_nodes(model.graph.node) for mark in node.attribute]
        for name in (name.decode() for mark in marks if mark.name == "__exclude_patterns" for name in mark.strings):
            if name not in _ALL:
                raise popart_exception(f"Invalid pattern name '{name}' in excludePatterns. {_CHOICES}")


def _known(name: str) -> str:
    if name not in _ALL:
        raise popart_exception(f"Unknown pattern {name}. {_CHOICES}")
    return name


def _mandatory(name: str) -> popart_exception:
    return popart_exception(
        f"Pattern '{name}' must be enabled at all times. To do without it, call enableRuntimeAsserts(False) on the "
        "Patterns first."
    )
