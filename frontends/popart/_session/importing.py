"""From a session's arguments to its imported model."""

from __future__ import annotations

import onnx

from popart.builder.tensor_settings import InputShapeInfo
from popart.options import SessionOptions
from poprep.compiler.training.model import Model
from poprep.onnx.importer import ImportSettings
from poprep.onnx.model import import_model


def import_for_session(
    proto: onnx.ModelProto, options: SessionOptions, training: bool, input_shapes: InputShapeInfo | None = None
) -> Model:
    settings = ImportSettings(
        replicas=options.getGlobalReplicationFactor(),
        training=training,
        constant_weights=options.constantWeights and not training,
        input_types=input_shapes._types() if input_shapes else {},
        pipelining=options.enablePipelining,
        strided_group_norm=options.groupNormStridedChannelGrouping,
        narrow_integers=options.enableSupportedDataTypeCasting,
    )
    return import_model(proto, settings)
