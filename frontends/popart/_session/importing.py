"""From a session's arguments to the way its model is imported."""

from __future__ import annotations

from popart.builder.tensor_settings import InputShapeInfo
from popart.options import SessionOptions
from poprep.onnx.importer import ImportSettings


def import_settings(
    options: SessionOptions, training: bool, input_shapes: InputShapeInfo | None = None
) -> ImportSettings:
    return ImportSettings(
        replicas=options.getGlobalReplicationFactor(),
        training=training,
        constant_weights=options.constantWeights and not training,
        input_types=input_shapes._types() if input_shapes else {},
        pipelining=options.enablePipelining,
        strided_group_norm=options.groupNormStridedChannelGrouping,
        narrow_integers=options.enableSupportedDataTypeCasting,
    )
