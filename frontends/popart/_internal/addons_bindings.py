"""The classes of popxl-addons' binding modules: each adds one of `poprep.addons` to a graph, from C++'s arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.site import Site
from ipusim.types import check
from popart import bindings as _ir
from poprep import addons
from poprep_collectives import Grouping

Ids = Mapping[int, str]


class CrossEntropyShardedOp:
    @staticmethod
    def createOpInGraph(
        graph: _ir.Graph,
        inputs: Ids,
        outputs: Ids,
        group: _ir.ReplicaGrouping,
        availableMemoryProportion: float,
        settings: Site,
    ) -> _ir.Op:
        return graph._add(addons.CrossEntropySharded(group._core), inputs, outputs, settings)


class CrossEntropyShardedWROp:
    @staticmethod
    def createOpInGraph(graph: _ir.Graph, inputs: Ids, outputs: Ids, ipus: Sequence[int], settings: Site) -> _ir.Op:
        return graph._add(addons.CrossEntropyAcrossIpus(tuple(ipus)), inputs, outputs, settings)


@dataclass
class Fp8ScalingBiasParams:
    min_fp32_exp_index: int
    format_span: int
    quantisation_error: float


class Fp8FindBestScaleOp:
    @staticmethod
    def create_op_in_graph(
        graph: _ir.Graph, inputs: Ids, outputs: Ids, params: Fp8ScalingBiasParams, settings: Site
    ) -> _ir.Op:
        op = addons.Fp8Scale(params.min_fp32_exp_index, params.format_span, params.quantisation_error)
        return graph._add(op, inputs, outputs, settings)


class GradReduceSquareAddOp:
    @staticmethod
    def createOpInGraph(graph: _ir.Graph, inputs: Ids, outputs: Ids, settings: Site) -> _ir.Op:
        return graph._add(addons.GradReduceSquareAdd(), inputs, outputs, settings)


class GroupQuantizeDecompressOp:
    @staticmethod
    def createOpInGraph(graph: _ir.Graph, inputs: Ids, outputs: Ids, settings: Site) -> _ir.Op:
        return graph._add(addons.GroupQuantizeDecompress(), inputs, outputs, settings)


class LayerNormDistributedOp:
    @staticmethod
    def createOpInGraph(
        graph: _ir.Graph, inputs: Ids, outputs: Ids, epsilon: float, group: _ir.ReplicaGrouping, settings: Site
    ) -> _ir.Op:
        return graph._add(addons.LayerNormDistributed(group._core, epsilon), inputs, outputs, settings)


@dataclass
class LinearLayoutParams:
    bs: int


class LinearLayoutOp:
    @staticmethod
    def create_op_in_graph(
        graph: _ir.Graph, inputs: Ids, outputs: Ids, params: LinearLayoutParams, settings: Site
    ) -> _ir.Op:
        return graph._add(addons.LinearLayout(), inputs, outputs, settings)


class ReplicatedAllReduceTPOp:
    @staticmethod
    def createOpInGraph(
        graph: _ir.Graph,
        inputs: Ids,
        outputs: Ids,
        op: _ir.CollectiveOperator,
        group: _ir.ReplicaGrouping,
        identicalInputs: bool,
        identicalGradInputs: bool,
        settings: Site,
    ) -> _ir.Op:
        reduction = addons.AllReduceTP(group._core, op._core, identicalInputs, identicalGradInputs)
        return graph._add(reduction, inputs, outputs, settings)


class ReplicatedAllGatherStridedOp:
    @staticmethod
    def createOpInGraph(
        graph: _ir.Graph, inputs: Ids, outputs: Ids, stride: int, groupSize: int, settings: Site
    ) -> _ir.Op:
        return graph._add(addons.AllGatherStrided(_strided(graph, stride, groupSize)), inputs, outputs, settings)


class ReplicatedAllReduceStridedOp:
    @staticmethod
    def createOpInGraph(
        graph: _ir.Graph,
        inputs: Ids,
        outputs: Ids,
        op: _ir.CollectiveOperator,
        stride: int,
        groupSize: int,
        identicalInputs: bool,
        identicalGradInputs: bool,
        settings: Site,
    ) -> _ir.Op:
        grouping = _strided(graph, stride, groupSize)
        reduction = addons.AllReduceStrided(grouping, op._core, identicalInputs, identicalGradInputs)
        return graph._add(reduction, inputs, outputs, settings)


class ReplicatedReduceScatterStridedOp:
    @staticmethod
    def createOpInGraph(
        graph: _ir.Graph,
        inputs: Ids,
        outputs: Ids,
        op: _ir.CollectiveOperator,
        stride: int,
        groupSize: int,
        configureOutputForReplicatedTensorSharding: bool,
        settings: Site,
    ) -> _ir.Op:
        grouping = _strided(graph, stride, groupSize)
        reduction = addons.ReduceScatterStrided(grouping, op._core, configureOutputForReplicatedTensorSharding)
        return graph._add(reduction, inputs, outputs, settings)


class RotaryPosEmbedOp:
    @staticmethod
    def createOpInGraph(graph: _ir.Graph, inputs: Ids, outputs: Ids, rotaryDim: int, settings: Site) -> _ir.Op:
        return graph._add(addons.RotaryPosEmbed(rotaryDim), inputs, outputs, settings)


@dataclass
class DenseSparseMatMulParams:
    nz: Sequence[float]
    cols: Sequence[int]
    rows: Sequence[int]
    output_cols: int


class DenseSparseMatMulOp:
    @staticmethod
    def create_op_in_graph(
        graph: _ir.Graph, inputs: Ids, outputs: Ids, params: DenseSparseMatMulParams, settings: Site
    ) -> _ir.Op:
        values = np.array(params.nz, graph.getTensor(inputs[0])._core.dtype)
        columns, starts = np.array(params.cols, np.int32), np.array(params.rows, np.int32)
        last = columns.max(initial=-1)
        check(last < params.output_cols, f"The sparse matrix has a column {last}, so output_cols must exceed that.")
        matrix = [graph._core.constant(part, graph.id + "/sparse") for part in (values, columns, starts)]
        op = addons.SparseMatmul((len(starts) - 1, params.output_cols))
        return graph._add(op, inputs, outputs, settings, *matrix)


def _strided(graph: _ir.Graph, stride: int, size: int) -> Grouping:
    return _ir.ReplicaGrouping(graph.getIr().owner.replication_factor, stride, size)._core
