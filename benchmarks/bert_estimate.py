"""The cost model's estimate for BERT-large pre-training, beside a published measurement.

    python -m benchmarks.bert_estimate [FOLDER]

The job is sequences of 128 tokens in a batch of 65,536, on 16 replicas of 4 pipelined IPUs, in float16 with Lamb.
With FOLDER it also writes report.html and trace.json there.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

import popart
from ipusim.state import Variable
from popart._session.importing import import_for_session
from poprep.optimizers.base import Batching
from poprep.reporting import Report
from poprep.training.editing import rewire
from poprep.training.settings import Anchor, Location, Locations, Placement, StepSettings
from poprep.training.step import build_program
from poprep_collectives import Grouping

PUBLISHED_SECONDS = 3.72  # A step, in the Graphcore tutorial of EPCC's Edinburgh International Data Facility.

HIDDEN, HEADS, FEED_FORWARD, VOCABULARY, POSITIONS = 1024, 16, 4096, 30_400, 512
SEQUENCE, MASKED = 128, 20
LAYERS_PER_IPU = (3, 7, 7, 7)  # The first IPU also has the embeddings and the loss.
REPLICAS, MICRO_BATCH, BATCH = 16, 8, 65_536
TOKENS = MICRO_BATCH * SEQUENCE


class Bert:
    def __init__(self):
        self.builder, self.weights = popart.Builder(), []
        self.onnx, self.graphcore = self.builder.aiOnnx, self.builder.aiGraphcore

    def weight(self, name, *shape):
        self.weights.append(self.builder.addInputTensor("FLOAT16", list(shape), name))
        return self.weights[-1]

    def indices(self, name, count):
        return self.builder.addInputTensor("INT32", [count], name)

    def dense(self, x, name, inputs, outputs):
        product = self.onnx.matmul([x, self.weight(f"{name}/weight", inputs, outputs)], name)
        return self.onnx.add([product, self.weight(f"{name}/bias", outputs)], f"{name}/biased")

    def norm(self, x, name):
        parameters = [self.weight(f"{name}/{part}", HIDDEN) for part in ("gamma", "beta")]
        return self.graphcore.groupnormalization([x, *parameters], 1, debugContext=name)[0]

    def dropout(self, x):
        return self.onnx.dropout([x], 1, 0.1)[0]

    def heads(self, x, name, order):
        projected = self.dense(x, name, HIDDEN, HIDDEN)
        return self.onnx.transpose([self.graphcore.reshape(projected, [MICRO_BATCH, SEQUENCE, HEADS, -1])], order)

    def layer(self, x, name):
        query, value = (self.heads(x, f"{name}/{part}", [0, 2, 1, 3]) for part in ("query", "value"))
        scores = self.onnx.matmul([query, self.heads(x, f"{name}/key", [0, 2, 3, 1])], f"{name}/scores")
        weights = self.onnx.softmax([self.graphcore.scale([scores], (HIDDEN // HEADS) ** -0.5)], 3)
        mixed = self.onnx.transpose([self.onnx.matmul([self.dropout(weights), value])], [0, 2, 1, 3])
        attended = self.dense(self.graphcore.reshape(mixed, [TOKENS, HIDDEN]), f"{name}/output", HIDDEN, HIDDEN)
        x = self.norm(self.onnx.add([x, self.dropout(attended)]), f"{name}/norm1")
        wide = self.graphcore.gelu([self.dense(x, f"{name}/up", HIDDEN, FEED_FORWARD)])
        narrow = self.dropout(self.dense(wide, f"{name}/down", FEED_FORWARD, HIDDEN))
        return self.builder.checkpointOutput([self.norm(self.onnx.add([x, narrow]), f"{name}/norm2")])[0]

    def embed(self, words):
        positions = self.weight("positions", POSITIONS, HIDDEN)
        parts = [
            self.onnx.gather([table, self.indices(name, TOKENS)])
            for table, name in ((words, "tokens"), (positions, "token positions"))
        ]
        return self.builder.checkpointOutput([self.dropout(self.norm(self.onnx.add(parts), "embedding/norm"))])[0]

    def masked_loss(self, x, words):
        x = self.onnx.gather([x, self.indices("masked positions", MICRO_BATCH * MASKED)])
        x = self.norm(self.graphcore.gelu([self.dense(x, "head", HIDDEN, HIDDEN)]), "head/norm")
        logits = self.onnx.matmul([x, self.onnx.transpose([words])], "logits")
        return self.graphcore.nllloss([self.onnx.softmax([logits], 1), self.indices("labels", MICRO_BATCH * MASKED)])

    def build(self):
        """Return the loss. It shares the embedding table, so a fifth stage returns to the first IPU."""
        builder, words, layers = self.builder, self.weight("words", VOCABULARY, HIDDEN), iter(range(24))
        for ipu, count in enumerate(LAYERS_PER_IPU):
            with builder.virtualGraph(ipu), builder.pipelineStage(ipu):
                if ipu == 0:
                    x = self.embed(words)
                for _ in range(count):
                    x = self.layer(x, f"layer{next(layers)}")
        with builder.virtualGraph(0), builder.pipelineStage(len(LAYERS_PER_IPU)):
            return self.masked_loss(x, words)


def bert_program():
    """A session would copy the weights' 670 MB several times, so they enter as inputs and become variables here."""
    bert, options = Bert(), popart.SessionOptions()
    loss = bert.build()
    options.enableReplicatedGraphs, options.replicatedGraphCount, options.enablePipelining = True, REPLICAS, True
    model = import_for_session(onnx.load_from_string(bert.builder.getModelProto()), options, training=True)
    variables = {}
    for name in bert.weights:
        loaded = model.tensors[name]
        model.graph.rename(loaded, f"unused {name}")
        del model.ir.streams[name]
        variable = Variable(name, loaded.type, Grouping.strided(REPLICAS))
        zeros = np.broadcast_to(np.float16(0), loaded.shape)
        model.tensors[name] = variables[loaded] = model.ir.main.add_variable(variable, zeros)
    rewire(model.graph, lambda node, x: variables.get(x, x))
    for loaded in variables:
        model.graph.remove(loaded.producer)
    settings = StepSettings(
        anchors={loss: Anchor("sum")},
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (0.006, False)}, mode=popart.AdamMode.Lamb)._core(),
        batching=Batching(BATCH // (REPLICAS * MICRO_BATCH), REPLICAS, "sum"),
        locations=Locations({"optimizer_state": Location(sharded_from=8192)}),
        placement=Placement(len(LAYERS_PER_IPU), "manual", pipelining="implicit"),
        recomputation="pipeline",
    )
    return build_program(model, settings)


def main(folder=None):
    program = bert_program()
    reports = [Report(program, system, name="BERT-large") for system in ("ipu-pod64", "bow-pod64")]
    print(reports[0], end="\n\n")
    for name, seconds in [*((x.system, x.step_seconds) for x in reports), ("published", PUBLISHED_SECONDS)]:
        print(f"{name:<10} {seconds:.2f} s a step, {round(BATCH / seconds, -2):,.0f} samples/s")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        reports[0].to_html(folder / "report.html")
        reports[0].to_trace(folder / "trace.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    main(parser.parse_args().folder)
