"""The program that docs/architecture.md traces goes through the engine as it says."""

import re

import numpy as np

import popxl
from ipusim.engine import blocks, engine
from popxl import ops
from tests.sources import ROOT


def test_the_traced_program(monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    exec(re.search(r"```py\n(ir = .*?)```", page, re.DOTALL)[1], names := {"np": np, "popxl": popxl, "ops": ops})
    stages = []

    def plan(stage, *rest):
        found = blocks.plan_blocks(stage, *rest)
        parts = found and [block.positions.tolist() for wave in found.waves for block in wave]
        instructions = [*(step.instruction for step in stage.stretch), *stage.collectives]
        stages.append(([x.op.name for x in instructions if x.inputs], parts))
        return found

    monkeypatch.setenv("POPREP_THREADS", "2")
    monkeypatch.setattr(engine, "plan_blocks", plan)
    with popxl.Session(names["ir"], "ipu_model") as session:
        session.run({stream: np.ones((6, *stream.shape), np.float32) for stream in names["ir"].get_all_h2d_streams()})
    assert stages == [
        (["HostLoad", "MatMul", "MatMul", "AllReduce"], [[replica] for replica in range(6)]),
        (["CompiledChain"], None),
    ]
