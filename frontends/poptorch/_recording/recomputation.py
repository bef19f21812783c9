"""Telling the reports which ops `torch.utils.checkpoint` would run again. It changes no value."""

from __future__ import annotations

from poprep.compiler.training.editing import user_ops
from poptorch._recording.recorder import Recorder
from poptorch.options import Options


def mark_checkpointed(recorder: Recorder, options: Options) -> None:
    """Mark each op inside a checkpoint, unless it makes one of the checkpoint's results, which are kept."""
    pipelines = options._strategy._pipelines and any(node.site.ipu for node in recorder.graph.nodes)
    is_automatic = not {"autoRecomputation", "enablePipelining"}.isdisjoint(options._Popart.options)
    if not recorder.checkpoints or pipelines or is_automatic:
        return  # A pipeline and the automatic strategies choose for themselves, and refuse marks.
    for nodes in user_ops(recorder.graph):
        for serials in (serials for serials in recorder.checkpoints if nodes[0].serial in serials):
            if all(reader.serial in serials for node in nodes for y in node.outputs for reader in y.consumers):
                nodes[0].notes["recompute"] = "Recompute"
