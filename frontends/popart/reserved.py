"""The prefixes of the tensor names that PopART generates."""

from collections.abc import Callable as _Callable

from poprep.compiler import reserved as _names


def _returning(prefix: str) -> _Callable[[], str]:
    def reserved_prefix() -> str:
        return prefix

    reserved_prefix.__doc__ = f"Return {prefix!r}, which PopART puts before an id to name a tensor of its own."
    return reserved_prefix


reservedAccl1Prefix = _returning(_names.ACCL1)
reservedAccl2Prefix = _returning(_names.ACCL2)
reservedAccl3Prefix = _returning(_names.ACCL3)
reservedAcclFinalOutPrefix = _returning(_names.ACCL_FINAL_OUT)
reservedAcclPrefix = _returning(_names.ACCL)
reservedAcclToReducePrefix = _returning(_names.ACCL_TO_REDUCE)
reservedAcclToUpdatePrefix = _returning(_names.ACCL_TO_UPDATE)
reservedAccumPrefix = _returning(_names.ACCUM)
reservedAdamUpdaterPrefix = _returning("AdamUpdater___")
reservedAutomaticLossScalePrefix = _returning("AutomaticLossScaleProxy___")
reservedDefaultAdamBeta1Prefix = _returning(_names.default_prefix("adamBeta1"))
reservedDefaultAdamBeta2Prefix = _returning(_names.default_prefix("adamBeta2"))
reservedDefaultAdamEpsPrefix = _returning(_names.default_prefix("adamEps"))
reservedDefaultDampeningScaleFactor1Prefix = _returning(_names.default_prefix("dampeningScaleFactor1"))
reservedDefaultLearningRatePrefix = _returning(_names.default_prefix("learningRate"))
reservedDefaultLossScalingPrefix = _returning(_names.default_prefix("lossScaling"))
reservedDefaultMaxWeightNormPrefix = _returning(_names.default_prefix("maxWeightNorm"))
reservedDefaultScaledLearningRate0Prefix = _returning(_names.default_prefix("scaledLearningRate0"))
reservedDefaultScaledLearningRate1Prefix = _returning(_names.default_prefix("scaledLearningRate1"))
reservedDefaultScaledMomentum1Prefix = _returning(_names.default_prefix("scaledMomentum1"))
reservedDefaultScaledWeightDecay1Prefix = _returning(_names.default_prefix("scaledWeightDecay1"))
reservedDefaultStepPrefix = _returning(_names.default_prefix("step"))
reservedDefaultWeightDecayPrefix = _returning(_names.default_prefix("weightDecay"))
reservedDefaultWeightDecayScaleFactor0Prefix = _returning(_names.default_prefix("weightDecayScaleFactor0"))
reservedFinalReducedGradPrefix = _returning("FinalReducedGradient___")
reservedGradientPrefix = _returning(_names.GRADIENT)
reservedLambR1SqPrefix = _returning("LambR1Sq___")
reservedLambR2SqPrefix = _returning("LambR2Sq___")
reservedLossScalingPrefix = _returning(_names.LOSS_SCALING)
reservedRandomSeedPrefix = _returning(_names.RANDOM_SEED)
reservedRemoteArgPrefix = _returning("RemoteArg___")
reservedRestoredPrefix = _returning(_names.RESTORED)
reservedSeedModifierPrefix = _returning("randomSeedModifier___")
reservedSpecificAdamBeta1Prefix = _returning(_names.specific_prefix("adamBeta1"))
reservedSpecificAdamBeta2Prefix = _returning(_names.specific_prefix("adamBeta2"))
reservedSpecificAdamEpsPrefix = _returning(_names.specific_prefix("adamEps"))
reservedSpecificDampeningScaleFactor1Prefix = _returning(_names.specific_prefix("dampeningScaleFactor1"))
reservedSpecificLearningRatePrefix = _returning(_names.specific_prefix("learningRate"))
reservedSpecificLossScalingPrefix = _returning(_names.specific_prefix("lossScaling"))
reservedSpecificMaxWeightNormPrefix = _returning(_names.specific_prefix("maxWeightNorm"))
reservedSpecificScaledLearningRate0Prefix = _returning(_names.specific_prefix("scaledLearningRate0"))
reservedSpecificScaledLearningRate1Prefix = _returning(_names.specific_prefix("scaledLearningRate1"))
reservedSpecificScaledMomentum1Prefix = _returning(_names.specific_prefix("scaledMomentum1"))
reservedSpecificScaledWeightDecay1Prefix = _returning(_names.specific_prefix("scaledWeightDecay1"))
reservedSpecificStepPrefix = _returning(_names.specific_prefix("step"))
reservedSpecificWeightDecayPrefix = _returning(_names.specific_prefix("weightDecay"))
reservedSpecificWeightDecayScaleFactor0Prefix = _returning(_names.specific_prefix("weightDecayScaleFactor0"))
reservedStashedPrefix = _returning("Stashed___")
reservedStepPrefix = _returning(_names.STEP)
reservedUpdatedVarPrefix = _returning(_names.UPDATED_VAR)
