"""PopTorch's enumerations."""

from enum import Enum, IntEnum


class AutoStage(IntEnum):
    """How blocks that the strategy does not list get their stage: their IPU's number, or the next number."""

    SameAsIpu = 0
    AutoIncrement = 1


class CommGroupType(IntEnum):
    """How replicas form groups. Of 8 replicas in pairs, Consecutive joins 0 with 1, and Orthogonal 0 with 4."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


class ConnectionType(IntEnum):
    """When an executor attaches to its device: on compiling, on the first call, or never."""

    Always = 0
    OnDemand = 1
    Never = 2


class DataLoaderMode(IntEnum):
    """Where a DataLoader loads: here, in another process, or there in small pieces that are joined afterwards."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class HalfFloatCastingBehavior(IntEnum):
    """Deprecated. Mixed operands always widen to float32."""

    FloatDowncastToHalf = 0
    HalfUpcastToFloat = 1
    Default = 2


class Liveness(IntEnum):
    """How long a serial phase's tensors stay on the chip."""

    AlwaysLive = 0
    OffChipAfterFwd = 1
    OffChipAfterFwdNoOverlap = 2
    OffChipAfterEachPhase = 3


class MatMulSerializationMode(Enum):
    """The axis along which `serializedMatMul` would split its work."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class MeanReductionStrategy(IntEnum):
    """When a mean of gradients divides: as each one is added, or at the end."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class MultiConvPlanType(IntEnum):
    """Whether the convolutions of a MultiConv would run side by side."""

    Parallel = 0
    Serial = 1


class OutputMode(IntEnum):
    """Which micro-batches' results a call returns. Default is All for inference and Final for training."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class OverlapMode(Enum):
    """The loop within which a device would overlap a transfer with computation."""

    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"


class ReductionType(IntEnum):
    """How the gradients of micro-batches and replicas are combined."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class SharingStrategy(IntEnum):
    """How a dataset reaches its loading process. Fork inherits it, and the others pickle it."""

    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class SyncPattern(IntEnum):
    """Which IPUs would synchronise together. It has no effect."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class VariableRetrievalMode(IntEnum):
    """Whether the host reads a grouped weight from each group's first replica, or from all replicas."""

    OnePerGroup = 0
    AllReplicas = 2
