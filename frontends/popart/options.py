"""Session options."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, fields

from popart._internal.records import Record, deprecated_alias
from popart.enums import (
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    ReductionType,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    VirtualGraphMode,
)
from popart.locations import TensorLocation, TensorLocationSettings
from popart.option_groups import (
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    ReplicatedCollectivesSettings,
)
from poprep_collectives.settings import POPART_CACHE_DIR, POPXL_CACHE_DIR

_OWN_TO_A_RANK = re.compile("globalReplicaOffset|enableEngineCaching|^export|^dot|Dot")


def _cache_from_environment() -> str:
    return POPXL_CACHE_DIR.text or POPART_CACHE_DIR.text


@dataclass(slots=True, kw_only=True)
class SessionOptions(Record):
    """The options of a session, which takes a copy of them. A misspelt name or a wrong type fails on assignment.

        options = popart.SessionOptions()
        options.enableReplicatedGraphs, options.replicatedGraphCount = True, 4
        options.enableGradientAccumulation, options.accumulationFactor = True, 8

    Options that only tune Poplar are accepted and have no effect. The manual's compatibility page lists them.
    """

    _enableRngStateManagement: bool = False
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    accumulationFactor: int = 1
    accumulatorTensorLocationSettings: TensorLocationSettings = field(default_factory=TensorLocationSettings)
    activationTensorLocationSettings: TensorLocationSettings = field(default_factory=TensorLocationSettings)
    aliasZeroCopy: bool = False
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(default_factory=AutomaticLossScalingSettings)
    batchSerializationSettings: BatchSerializationSettings = field(default_factory=BatchSerializationSettings)
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    cachePath: str = field(default_factory=lambda: _cache_from_environment() or "session_cache")
    compileEngine: bool = True
    constantWeights: bool = True
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    createImplicitPipeliningFwdOnlyProgram: bool = False
    customCodeletCompileFlags: str = ""
    customCodelets: list[str] = field(default_factory=list)
    decomposeGradSum: bool = False
    defaultBufferingDepth: int = 1
    delayVarUpdates: bool = True
    disableGradAccumulationTensorStreams: bool = False
    disableOptimizerStateTensorStreams: bool = False
    dotChecks: set[str] = field(default_factory=set)
    dotOpNames: bool = False
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableDistributedReplicatedGraphs: bool = False
    enableEfficientOverlapIOTopoCons: bool = False
    enableEngineCaching: bool = field(default_factory=lambda: bool(_cache_from_environment()))
    enableExplicitMainLoops: bool = False
    enableFloatingPointChecks: bool = False
    enableFullyConnectedPass: bool = True
    enableGradientAccumulation: bool = False
    enableInplaceAmbiguityChecking: bool = False
    enableLoadAndOffloadRNGState: bool = False
    enableMergeExchange: bool = True
    enableNonStableSoftmax: bool = False
    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    enablePipelining: bool = False
    enablePrefetchDatastreams: bool = True
    enableReplicatedGraphs: bool = False
    enableStableNorm: bool = False
    enableStochasticRounding: bool = False
    enableSupportedDataTypeCasting: bool = True
    enableVariablesCaching: bool = True
    engineOptions: dict[str, str] = field(default_factory=dict)
    ensureFp32LossScaleTensor: bool = False
    executionPhaseSettings: ExecutionPhaseSettings = field(default_factory=ExecutionPhaseSettings)
    experimentalSettings: ExperimentalSettings = field(default_factory=ExperimentalSettings)
    explicitRecomputation: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    finalDotOp: int = 10000
    firstDotOp: int = 0
    gclOptions: dict[str, str] = field(default_factory=dict)
    globalReplicaOffset: int = 0
    globalReplicationFactor: int = 1
    groupHostSync: bool = False
    groupNormStridedChannelGrouping: bool = False
    hardwareInstrumentations: set[Instrumentation] = field(default_factory=lambda: {Instrumentation.Outer})
    instrumentWithHardwareCycleCounter: bool = False
    kahnTieBreaker: str = "greedy"
    logDir: str = ""
    lstmOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = MeanReductionStrategy.Post
    mergeVarUpdate: MergeVarUpdateType = MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    numIOTiles: int = 0
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(default_factory=TensorLocationSettings)
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    outlineSequenceBreakCost: float = 10000.0
    outlineThreshold: float = 1.0
    partialsTypeMatMuls: str = ""
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(default_factory=ReplicatedCollectivesSettings)
    replicatedGraphCount: int = 1
    reportOptions: dict[str, str] = field(default_factory=dict)
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    separateCallOpPdfs: bool = True
    serializedPoprithmsShiftGraphsDir: str = ""
    stashAllTensorsInferencePipeline: bool = False
    strictOpVersions: bool = True
    subgraphCopyingStrategy: SubgraphCopyingStrategy = SubgraphCopyingStrategy.OnEnterAndExit
    swapLimitScheduler: int = 1000000000
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field(default_factory=dict)
    throwIfLog2ScaleTensorNotInRange: bool = True
    timeLimitScheduler: float = 1000000000.0
    transitiveClosureOptimizationThreshold: int = 100000
    updatableBuffers: list[str] = field(default_factory=list)
    updatableNamedBuffers: list[str] = field(default_factory=list)
    useHostCopyOps: bool = False
    useLoopCandidateCreator: bool = False
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    weightTensorLocationSettings: TensorLocationSettings = field(default_factory=TensorLocationSettings)

    defaultPrefetchBufferingDepth = deprecated_alias("defaultPrefetchBufferingDepth", "defaultBufferingDepth")
    prefetchBufferingDepthMap = deprecated_alias("prefetchBufferingDepthMap", "bufferingDepthMap")
    serializedPoprithmsAnnealGraphsDir = deprecated_alias(
        "serializedPoprithmsAnnealGraphsDir", "serializedPoprithmsShiftGraphsDir"
    )

    def enableExplicitIR(self, enable: bool, /) -> None:
        """Set `enableExplicitMainLoops`, `useHostCopyOps` and `explicitRecomputation` together."""
        self.enableExplicitMainLoops = self.useHostCopyOps = self.explicitRecomputation = enable

    def getGlobalReplicationFactor(self) -> int:
        """Return the number of replicas in all instances together."""
        return self.globalReplicationFactor if self.enableDistributedReplicatedGraphs else self._local_replicas

    @property
    def _local_replicas(self) -> int:
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    @property
    def _accumulation(self) -> int:
        return self.accumulationFactor if self.enableGradientAccumulation else 1

    def _shared(self) -> dict[str, object]:
        """The options that all ranks must set alike. Texts and collections may hold paths, so they are left out."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if not _OWN_TO_A_RANK.search(f.name)}
        return {name: value for name, value in values.items() if not isinstance(value, str | list | set | dict)}
