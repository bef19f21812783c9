"""The names of the tensors that a session adds to a model. They are PopART's, and saved files hold them.

Most are prefixes, which the id of a weight or of another tensor follows. Spell none of them anywhere else.
"""

import re

GRADIENT = "Gradient___"
RESTORED = "Restored___"
"""A tensor as a pipeline's stash gives it back."""
STALE = "Stale___"
"""An old value of a weight, for the stages of a pipeline that lag behind its updates."""

ACCUM = "Accum___"
"""The sum of a batch's gradients so far."""
ACCL = "Accl___"
"""SGD's velocity, when it is also the accumulator."""
ACCL1, ACCL2, ACCL3 = "Accl1___", "Accl2___", "Accl3___"
"""An optimizer's first, second and third tensor of state, such as Adam's moments."""
STEP = "Step___"
PREVIOUS_LOSS_SCALING = "PreviousLossScaling_"
NESTEROV_SUFFIX = "_nesterovGrad"

UPDATED_VAR = "UpdatedVar___"
ACCL_TO_REDUCE, ACCL_TO_UPDATE, ACCL_FINAL_OUT = "AcclIntoReduce___", "AcclIntoUpdate___", "AcclOutOfAcclUpdate___"
GLOBAL_NORM = "GlobalNorm___"
"""The number of a clip group follows."""
LOSS_SCALING = "lossScaling_"
"""The name of the loss's type follows."""
RANDOM_SEED = "randomSeed___"

# Whole names.
SEED = RANDOM_SEED + "fromHost"
ROUNDING_STATE = "rngStateTensor"
MICRO_BATCH_COUNTER = "Counter___micro_batches"
FINAL_LOSS_SCALE = "finalLossScale"
LOSS_SCALE_FACTOR = "lossScaleUpdateFactor"
LOSS_SCALE_COUNTER = "Histogram_counter"
LOSS_SCALE_STATISTICS = ACCUM + "autoLossScaleStats"

STATE_PREFIXES = (ACCL, ACCL1, ACCL2, ACCL3, STEP, PREVIOUS_LOSS_SCALING)
"""Those of a weight's optimizer state."""
STATE_NAME = re.compile(f"(?P<prefix>{'|'.join(STATE_PREFIXES)})(?P<weight>.*)", re.DOTALL)
SAVED_STATE = (*STATE_PREFIXES, LOSS_SCALE_FACTOR, LOSS_SCALE_COUNTER)
"""How the names start of the initializers that `modelToHost` adds to a model."""

SEPARATOR = "___"


def default_prefix(stem: str) -> str:
    """Return the prefix of a hyper-parameter that all weights of one type share. That type's name follows."""
    return f"{stem}{SEPARATOR}default{SEPARATOR}"


def specific_prefix(stem: str) -> str:
    """Return the prefix of a hyper-parameter of one weight."""
    return f"{stem}{SEPARATOR}specific{SEPARATOR}"
