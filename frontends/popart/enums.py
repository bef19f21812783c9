"""PopART's enumerations."""

import enum


class _Enum(enum.Enum):
    """As in pybind11, a member converts to its number but does not equal it."""

    def __index__(self) -> int:
        return self.value


class AccumulateOuterFragmentSchedule(_Enum):
    """How PopART orders weight updates between IPUs. It has no effect in poprep."""

    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


class AdamMode(_Enum):
    """The member of the Adam family. The NoBias forms leave out the bias correction."""

    Adam = 0
    AdamNoBias = 1
    AdaMax = 2
    Lamb = 3
    LambNoBias = 4


class AdaptiveMode(_Enum):
    """The rule of an `Adaptive` optimizer."""

    AdaGrad = 0
    RMSProp = 1
    CenteredRMSProp = 2
    AdaDelta = 3


class AnchorReturnTypeId(_Enum):
    """Which values of an anchor a run returns: the last, every n-th, all, or their sum."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3


class AutodiffStitchStrategy(_Enum):
    """How a gradient graph gets the forward values that it needs. It has no effect in poprep."""

    RecomputeMinimal = 0
    RecomputeAllNonInputs = 1
    AddFwdOutputs = 2
    SafeAddFwdOutputs = 3


class BatchSerializationBatchSchedule(_Enum):
    """How PopART orders the slices of a serialised batch. It has no effect in poprep."""

    Scheduler = 0
    Isomorphic = 1
    OverlapOnIo = 2
    OverlapOnCompute = 3


class BatchSerializationMethod(_Enum):
    """Whether the slices of a serialised batch are unrolled or looped over. It has no effect in poprep."""

    UnrollDynamic = 0
    UnrollStatic = 1
    Loop = 2


class BatchSerializationTransformContext(_Enum):
    """Whether a batch is serialised before or after differentiation. It has no effect in poprep."""

    Fwd = 0
    Forward = 0
    Bwd = 1
    Backward = 1


class CommGroupType(_Enum):
    """How replicas are grouped: all together, neighbours, evenly spaced ones, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


class DataType(_Enum):
    """A tensor's element type."""

    UINT8 = 0
    INT8 = 1
    FLOAT8_143 = 2
    FLOAT8_152 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    UINT32 = 8
    UINT64 = 9
    BOOL = 10
    FLOAT = 11
    FLOAT16 = 12
    BFLOAT16 = 13
    DOUBLE = 14
    COMPLEX64 = 15
    COMPLEX128 = 16
    STRING = 17
    UNDEFINED = 18


class DeviceConnectionType(_Enum):
    """When a device attaches: as it is acquired, when a session first needs it, or never."""

    Always = 0
    OnDemand = 1
    Never = 2


class DeviceSelectionCriterion(_Enum):
    """Which of the free devices is acquired."""

    First = 0
    Random = 1


class DeviceType(_Enum):
    """The kind of a device. See `DeviceManager`."""

    IpuModel = 0
    Cpu = 1
    Ipu = 2
    OfflineIpu = 3
    Sim = 4


class ExchangeStrategy(_Enum):
    """How far a device overlaps a stream's transfers with computing. It has no effect in poprep."""

    JustInTime = 0
    OverlapInnerLoop = 1
    OverlapLoops = 2
    OverlapStep = 3


class ExecutionPhaseIOSchedule(_Enum):
    """Whether a phase's tensors are loaded during the phase before, or when needed. It has no effect in poprep."""

    Preload = 0
    OnDemand = 1


class ExecutionPhaseSchedule(_Enum):
    """How PopART orders optimizer steps and transfers within a phase. It has no effect in poprep."""

    Interleaving = 0
    Batch = 1
    BatchClusteredIO = 2


class GradientTensorTrackingMethod(_Enum):
    """Which gradients automatic loss scaling watches."""

    AllNonViewChangingGradientTensors = 0
    ConvAndMatmulGradients = 1
    GradientsOfUserSpecifiedTensors = 2


class InitType(_Enum):
    """What `aiGraphcore.init` fills its tensor with. poprep gives zeros for both."""

    NoInit = 0
    Zero = 1


class Instrumentation(_Enum):
    """Whether hardware counts the cycles of a whole run or of each IPU's part. It has no effect in poprep."""

    Outer = 0
    Inner = 1


class IrSerializationFormat(_Enum):
    """The format of a session's `_serializeIr`."""

    JSON = 0


class MeanReductionStrategy(_Enum):
    """How gradients are averaged: by a running mean, or by a sum that the optimizer divides."""

    Running = 0
    Post = 1


class MergeVarUpdateType(_Enum):
    """How PopART joins the updates of small weights. It has no effect in poprep."""

    Off = 0
    All = 1
    AutoLoose = 2
    AutoTight = 3


class PatternsLevel(_Enum):
    """A ready-made set of `Patterns`."""

    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3


class RecomputationType(_Enum):
    """Which activations are dropped after the forward pass, and computed again for the backward pass."""

    NoRecompute = 0
    Standard = 1
    NormOnly = 2
    Pipeline = 3
    RecomputeAll = 4


class RecomputeType(_Enum):
    """Whether one op's outputs are kept for the backward pass (Checkpoint) or computed again."""

    Undefined = 0
    Checkpoint = 1
    Recompute = 2
    Recomputed = 3


class RecoveryAction(_Enum):
    """The reset that real hardware needs after a recoverable error."""

    IPU_RESET = 0
    LINK_RESET = 1
    PARTITION_RESET = 2
    FULL_RESET = 3


class ReductionType(_Enum):
    """How a loss combines its elements, or training its micro-batches and replicas."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class ReplicatedStreamMode(_Enum):
    """Whether all replicas get the same input (Broadcast) or each its own (Replicate)."""

    Broadcast = 0
    Replicate = 1


class ReplicatedTensorSharding(_Enum):
    """Whether each replica holds only a part of a variable that is equal on all of them."""

    Off = 0
    On = 1


class SGDAccumulatorAndMomentum(_Enum):
    """Whether SGD accumulates gradients in its velocity, or in a tensor of their own."""

    Combined = 0
    Separate = 1


class ScatterReduction(_Enum):
    """How `aiGraphcore.scatterreduce` combines the values that land on one position."""

    Sum = 0
    Max = 1
    Min = 2
    Mul = 3
    NoReduction = 4


class SubgraphCopyingStrategy(_Enum):
    """When PopART copies a subgraph's inputs and outputs. It has no effect in poprep."""

    OnEnterAndExit = 0
    JustInTime = 1


class SyncPattern(_Enum):
    """Which IPUs of a device synchronise with the host together. It has no effect in poprep."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class SyntheticDataMode(_Enum):
    """What inputs hold when a session runs without host data. Off uses the real data."""

    Off = 0
    Zeros = 1
    RandomNormal = 2
    RandomUniform = 3


class TensorRemapType(_Enum):
    """In which passes `aiGraphcore.tensorremap` lays a tensor out anew. It has no effect in poprep."""

    FwdBwdReverse = 0
    FwdBwd = 1
    Fwd = 2


class TensorStorage(_Enum):
    """Whether a tensor rests in the IPU's own memory or in streaming memory."""

    OnChip = 0
    OffChip = 1


class TileSet(_Enum):
    """The tiles of an IPU that compute, or those set aside by `numIOTiles`."""

    Compute = 0
    IO = 1


class VariableRetrievalMode(_Enum):
    """Whether the host reads one replica of each group or all replicas. AllReduceReplicas is not supported."""

    OnePerGroup = 0
    AllReduceReplicas = 1
    AllReplicas = 2


class VirtualGraphMode(_Enum):
    """How ops are placed on a replica's IPUs: not at all, by `Builder.virtualGraph`, automatically or by phase."""

    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3


class WeightDecayMode(_Enum):
    """Whether weight decay is added to the optimizer's step (Decay, as in AdamW) or to the gradient."""

    Decay = 0
    L2Regularization = 1
