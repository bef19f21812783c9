"""Optimizers under PopART's names: their arguments, checks, hash and rules of replacement."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ipusim.errors import popart_exception
from ipusim.types import BFLOAT16, FLOAT16, FLOAT32
from popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from poprep.compiler.optimizers import adam, adaptive, base, sgd
from poprep.compiler.optimizers.hyper import Hyper

__all__ = [
    "SGD",
    "Adam",
    "Adaptive",
    "ClipNormSettings",
    "ConstSGD",
    "Optimizer",
    "OptimizerValue",
    "OptimizerValueMap",
]

Values = Mapping[str, Any]
"""Each value is a pair (value, isConst) or an OptimizerValue."""

_DTYPES = {DataType.UNDEFINED: None, DataType.FLOAT: FLOAT32, DataType.FLOAT16: FLOAT16, DataType.BFLOAT16: BFLOAT16}


class OptimizerValue:
    """A hyper-parameter. Only one that is not const can be changed by `updateOptimizerFromHost`."""

    def __init__(self, val: Any = 0.0, isConst: bool = True) -> None:
        if isinstance(val, tuple | list):
            val, isConst = val
        self._setting = Hyper(float(np.float32(float(val))), bool(isConst))

    def val(self) -> float:
        """Return the value, rounded to float32."""
        return self._setting.value

    def isConst(self) -> bool:
        """Tell whether the value is compiled into the session."""
        return self._setting.const

    def __repr__(self) -> str:
        return f"OptimizerValue({np.float32(self.val())!s}, {self.isConst()})"


class OptimizerValueMap:
    """One hyper-parameter of an optimizer."""

    def __init__(self, default: OptimizerValue) -> None:
        self._default = default

    def getDefault(self) -> OptimizerValue:
        """Return the value for weights that have none of their own."""
        return self._default


class ClipNormSettings:
    """Scales the gradients of a group of weights down whenever their joint L2 norm exceeds `maxNorm`."""

    def __init__(self, weightIds: Iterable[str], maxNorm: float) -> None:
        if isinstance(weightIds, str):
            raise TypeError(f"weightIds is a list of tensor ids, not one string: use [{weightIds!r}].")
        self.weightIds = list(weightIds)
        self.maxNorm = float(maxNorm)
        self._all_weights = False

    @staticmethod
    def clipWeights(weightIds: Iterable[str], maxNorm: float, /) -> ClipNormSettings:
        """Return settings that clip these weights together."""
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float, /) -> ClipNormSettings:
        """Return settings that clip all of a model's weights together."""
        settings = ClipNormSettings([], maxNorm)
        settings._all_weights = True
        return settings

    def _group(self) -> base.ClipGroup:
        if not self.maxNorm >= 0:
            raise popart_exception(f"The maxNorm of a clip group must be positive or 0, but is {self.maxNorm}.")
        return base.ClipGroup(None if self._all_weights else tuple(self.weightIds), float(self.maxNorm))


def _reader(key: str, description: str) -> Callable[[Optimizer], OptimizerValueMap]:
    def read(self: Optimizer) -> OptimizerValueMap:
        return OptimizerValueMap(OptimizerValue(self._defaults[key].value, self._defaults[key].const))

    read.__doc__ = f"Return {description}, as an OptimizerValueMap."
    return read


class Optimizer:
    """The base of SGD, Adam and Adaptive. Each takes a dict of pairs `(value, isConst)`.

        popart.Adam({"defaultLearningRate": (1e-3, False), "lossScaling": (128, True)})

    Keys that are left out keep their defaults, which are const. "lossScaling" (1) multiplies the loss before
    backpropagation, and the update divides it out again.
    """

    _DEFAULTS: ClassVar[dict[str, float]]
    """By the keys of `insertSpecific`. The constructor spells them like `defaultLearningRate`."""

    def __init__(self, values: Values, clipping: Sequence[ClipNormSettings], accumulator: DataType) -> None:
        keys = {key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}": key for key in self._DEFAULTS}
        given = self._parse(values, {**keys, "lossScaling": "lossScaling"})
        self._loss_scale = replace(given.pop("lossScaling", Hyper(1.0)), scale_power=1)
        if (scale := self._loss_scale.value) == 0 or math.isinf(scale):
            raise popart_exception(f"Loss scaling cannot be {scale:g} in {self._kind}: gradients are divided by it.")
        self._defaults = self._checked({key: OptimizerValue(x)._setting for key, x in self._DEFAULTS.items()} | given)
        self._specific: dict[str, dict[str, Hyper]] = {}
        self._clipping = tuple(settings._group() for settings in clipping)
        self._accumulator = _dtype(accumulator)

    def insertSpecific(self, tensorId: str, values: Values, /) -> None:
        """Give one weight its own values, with keys such as "learningRate". The others stay the defaults."""
        if tensorId in self._specific:
            raise popart_exception(
                f"Attempt to insert specific value for optimization Tensor {tensorId} failed as there is already a "
                "specific value for it. Give all of a weight's values in one call."
            )
        given = self._parse(values, {key: key for key in self._DEFAULTS})
        self._specific[tensorId] = self._checked(self._defaults | given)

    def getLossScalingVal(self) -> float:
        """Return the loss scale."""
        return self._loss_scale.value

    learningRates = _reader("learningRate", "the learning rates")
    weightDecays = _reader("weightDecay", "the weight decays")

    def _core(self) -> base.Optimizer:
        """A snapshot: later calls of `insertSpecific` do not change it."""
        raise NotImplementedError

    def _snapshot(self, kind: type[base.Optimizer], *options: Any) -> base.Optimizer:
        return kind(self._defaults, dict(self._specific), self._loss_scale, self._clipping, *options)

    def _facts(self) -> dict[str, str]:
        """Everything about the optimizer that shapes a new session's Program."""
        return self._core().compiled_in()

    def _hash(self) -> int:
        """Equal, in any process, for optimizers that give the same Program."""
        facts = sorted(self._facts().items())
        return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], "little")

    def _check_replacement(self, new: Optimizer) -> None:
        ours, theirs = self._core(), new._core()
        if ours.compiled_in() == theirs.compiled_in():  # Then no weight's rule needs to be worked out.
            return
        was, now = ours.fixed_values(), theirs.fixed_values()
        for fact in (fact for fact in was | now if was.get(fact) != now.get(fact)):
            raise popart_exception(
                f"New optimizer is not a valid replacement. For {fact} the session has {was.get(fact, 'nothing')}, but "
                f"the new one has {now.get(fact, 'nothing')}. Only values that are not const can change; anything else "
                "needs a new session."
            )

    @property
    def _kind(self) -> str:
        return "SGD" if isinstance(self, SGD) else type(self).__name__

    def _parse(self, values: Values, keys: Mapping[str, str]) -> dict[str, Hyper]:
        settings = {}
        for key, value in values.items():
            if key not in keys:
                raise popart_exception(f"Invalid key, {key}, in {self._kind}. The allowed keys are {', '.join(keys)}.")
            if not isinstance(value, OptimizerValue):
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError(f"'{key}' takes a pair (value, isConst), such as ({value!r}, True).")
                value = OptimizerValue(*value)
            if math.isnan(value.val()):
                raise popart_exception(f"'{key}' is NaN in {self._kind}. Give it a number.")
            settings[keys[key]] = value._setting
        return settings

    def _checked(self, settings: dict[str, Hyper]) -> dict[str, Hyper]:
        for key, setting in settings.items():
            if setting.value < 0:
                words = "".join(f" {letter.lower()}" if letter.isupper() else letter for letter in key)
                raise popart_exception(f"Negative {words} ({setting.value:g}) in {self._kind}. It must be 0 or more.")
        if settings["learningRate"].is_zero:
            raise popart_exception(
                f"Constant, zero learning rate in {self._kind}: the weights could never change. Give it as (0, False)."
            )
        return settings


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum. Values are pairs `(value, isConst)`.

    The keys are "defaultLearningRate" (0.1), "defaultWeightDecay" (0), "defaultMomentum" (0), "defaultDampening" (0),
    "defaultVelocityScaling" (1), "nesterov" (0) and "lossScaling" (1).

    `accumType` is the type of the gradient accumulator and `accl1Type` that of a `Separate` velocity; UNDEFINED is the
    weight's. A `Combined` velocity is its own accumulator, and has the weight's type.
    """

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "nesterov": 0.0,
    }

    def __init__(
        self,
        pyd: Values,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: Any = "sgd",
    ) -> None:
        super().__init__(pyd, clip_norm_settings, accumType)
        self._separate = SGDAccumulatorAndMomentum(accumulatorAndMomentum) is SGDAccumulatorAndMomentum.Separate
        self._velocity = _dtype(accl1Type)

    momentums = _reader("momentum", "the momenta")
    dampenings = _reader("dampening", "the dampenings")
    velocityScalings = _reader("velocityScaling", "the velocity scales")
    nesterov = _reader("nesterov", "the nesterov flags")

    def _core(self) -> base.Optimizer:
        """Settings that no weight's variant reads are left out, so that they do not change the hash."""
        plain = [settings["momentum"].is_zero for settings in (self._defaults, *self._specific.values())]
        if self._separate and not all(plain):
            return self._snapshot(sgd.Sgd, self._accumulator, True, self._velocity)
        return self._snapshot(sgd.Sgd, self._accumulator if any(plain) else None, False, None)

    def _facts(self) -> dict[str, str]:
        """As in PopART, a session that starts with a momentum of 0 never uses nesterov."""
        return super()._facts() | {
            f"nesterov in use by '{weight}'": "no"
            for weight, settings in {"": self._defaults, **self._specific}.items()
            if settings["nesterov"].value and not (settings["momentum"].value or settings["momentum"].const)
        }

    def _checked(self, settings: dict[str, Hyper]) -> dict[str, Hyper]:
        if (scaling := settings["velocityScaling"].value) <= 0:
            raise popart_exception(f"Non-positive velocity scaling ({scaling:g}) in SGD is not supported.")
        if settings["nesterov"].value and (dampening := settings["dampening"].value) > 0:
            raise popart_exception(f"Nesterov momentum requires zero dampening, but it is {dampening:g} in SGD.")
        # The flag chooses ops, so it is compiled in whatever its pair says.
        return super()._checked(settings) | {"nesterov": Hyper(settings["nesterov"].value)}


class ConstSGD(SGD):
    """SGD without momentum, from plain numbers. None of them can change during a session."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    """Adam, AdaMax or Lamb, according to `mode`. Values are pairs `(value, isConst)`.

    The keys are "defaultLearningRate" (0.1), "defaultWeightDecay" (0), "defaultBeta1" (0.9), "defaultBeta2" (0.999),
    "defaultEps" (1e-6), "defaultMaxWeightNorm" (10, for Lamb) and "lossScaling" (1).

    `accum_type`, `accl1_type` and `accl2_type` are the types of the gradient accumulator and the two moments; UNDEFINED
    is the weight's. `scaled_optimizer_state` keeps the loss scale in the moments, so that float16 ones do not
    underflow.
    """

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
    }

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: Any = "adam",
    ) -> None:
        values = {"defaultMaxWeightNorm" if key == "maxWeightNorm" else key: value for key, value in values.items()}
        super().__init__(values, clip_norm_settings, accum_type)
        dtypes = _dtype(accl1_type), _dtype(accl2_type)
        self._options = AdamMode(mode).name, _is_l2(weight_decay_mode), dtypes, bool(scaled_optimizer_state)

    beta1s = _reader("beta1", "the first moment's decay rates")
    beta2s = _reader("beta2", "the second moment's decay rates")
    epss = _reader("eps", "the epsilons")
    maxWeightNorms = _reader("maxWeightNorm", "the limits of Lamb's weight norm")

    def _core(self) -> base.Optimizer:
        return self._snapshot(adam.Adam, self._accumulator, *self._options)


class Adaptive(Optimizer):
    """RMSProp, centred RMSProp, AdaGrad or AdaDelta, according to `mode`. Values are pairs `(value, isConst)`.

    The keys are "defaultLearningRate" (0.01), "defaultWeightDecay" (0), "defaultAlpha" (0.99), "defaultMomentum" (0),
    "defaultEps" (1e-6) and "lossScaling" (1).

    The four types are those of the gradient accumulator, the mean square, the mode's second average and the momentum;
    UNDEFINED is the weight's. `rmsprop_tf_variant` follows TensorFlow's RMSProp.
    """

    _DEFAULTS: ClassVar = {"learningRate": 0.01, "weightDecay": 0.0, "alpha": 0.99, "momentum": 0.0, "eps": 1e-6}

    def __init__(
        self,
        values: Values,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: Any = "adaptive",
    ) -> None:
        super().__init__(values, (), accum_type)
        name = AdaptiveMode(mode).name
        if rmsprop_tf_variant and not name.endswith("RMSProp"):
            raise popart_exception(f"rmsprop_tf_variant is only valid with RMSProp and CenteredRMSProp, not {name}.")
        dtypes = _dtype(accl1_type), _dtype(accl2_type), _dtype(accl3_type)
        self._options = name, _is_l2(weight_decay_mode), dtypes, bool(rmsprop_tf_variant)

    alphas = _reader("alpha", "the averages' decay rates")
    momentums = _reader("momentum", "the momenta")
    epss = _reader("eps", "the epsilons")

    def _core(self) -> base.Optimizer:
        return self._snapshot(adaptive.Adaptive, self._accumulator, *self._options)


def _dtype(type: DataType) -> np.dtype | None:
    if type not in _DTYPES:
        raise popart_exception(
            f"Optimizer state must be DataType.FLOAT, FLOAT16 or UNDEFINED (or BFLOAT16), but {type} was given."
        )
    return _DTYPES[type]


def _is_l2(mode: WeightDecayMode) -> bool:
    return WeightDecayMode(mode) is WeightDecayMode.L2Regularization
