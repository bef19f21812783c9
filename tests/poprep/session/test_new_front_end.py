"""A front end needs only poprep: this one trains, caches, saves and reports without any of the others."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import poprep
from ipusim.state import Variable
from ipusim.types import FLOAT32, TensorType
from poprep.compiler.building import ModelBuilder
from poprep.compiler.optimizers.base import Batching
from poprep.compiler.optimizers.hyper import Hyper
from poprep.compiler.optimizers.sgd import Sgd
from poprep.compiler.training.anchors import anchor_stream
from poprep.compiler.training.model import Model
from poprep.compiler.training.settings import Anchor, StepSettings
from poprep.session import distribute
from poprep.session.compilation import Compilation
from poprep.session.settings import Settings
from poprep.session.sources import Source, compile_step, ir_digest
from poprep_collectives import Grouping

REPLICAS, SCALAR = 4, TensorType((), FLOAT32)
VALUES = {"learningRate": 0.5, "weightDecay": 0, "momentum": 0, "dampening": 0}
OPTIMIZER = Sgd({name: Hyper(value) for name, value in VALUES.items()}, {}, Hyper(1), (), None, False, None)


class Function(Source):
    """Minimises `function(w, x)` over one weight."""

    has_custom_ops = False

    def __init__(self, function, start):
        builder, self.start = ModelBuilder(REPLICAS), np.array(start, FLOAT32)
        w = builder.ir.main.add_variable(Variable("w", SCALAR, Grouping.strided(REPLICAS)), self.start)
        with builder.graph.building():
            loss = function(w, builder.add_input("x", SCALAR))
        self.model = Model(builder.ir, builder.graph, {"w": w, "loss": loss}, builder.seeds)
        self.facts = {"the function": ir_digest(builder.ir)}
        self.step = StepSettings(1, {"loss": Anchor()}, "loss", OPTIMIZER, Batching(None, REPLICAS))

    def compile(self, settings):
        return compile_step(self.model, self.step, settings)

    def values(self, program):
        return {"w": self.start}


class Trainer:
    def __init__(self, function, start, cache):
        compilation = Compilation(Function(function, start), Settings(distribute(REPLICAS), cache=cache))
        compilation.build()
        compilation.fill_cache(compilation.program)
        self.core = compilation.start()
        self.core.weights_from_host()

    def __poprep_session__(self, loading=False):
        return self.core

    def step(self, x):
        losses = np.zeros((1, REPLICAS), FLOAT32)
        self.core.run({"x": np.array([x], FLOAT32)}, {anchor_stream("loss"): losses})
        return losses[0].tolist()


def use_everything(folder):
    first, second = (Trainer(lambda w, x: w * x, start, folder / "cache") for start in (1, 3))
    assert [poprep.executable_info(x).hit for x in (first, second)] == [False, True]
    assert first.step([1, 2, 3, 4]) == [1, 2, 3, 4]
    assert second.step([1, 1, 1, 1]) == [3, 3, 3, 3]
    poprep.save_checkpoint(first, folder / "run.h5")
    poprep.load_checkpoint(second, folder / "run.h5")
    assert second.step([1, 1, 1, 1]) == [1 - 0.5 * 10] * 4
    assert "4 replicas" in str(poprep.report(second))
    assert not {"popart", "popxl", "poptorch", "popdist"} & sys.modules.keys()


def test_a_new_front_end_needs_none_of_the_others(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True)


if __name__ == "__main__":
    use_everything(Path(sys.argv[1]))
