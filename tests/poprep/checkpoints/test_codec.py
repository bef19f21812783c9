import json
from dataclasses import replace

import numpy as np
import pytest

from ipusim.engine import Engine
from ipusim.errors import popart_exception
from ipusim.listing import listing
from ipusim.lowering import lower
from ipusim.ops.creation import Full
from ipusim.types import FLOAT32, TensorType
from poprep.session import codec
from tests.ipusim.ops.test_ops import CASES, draw, varying, with_gradients
from tests.poprep.checkpoints.sessions import make, mlp
from tests.running import assert_same_bits, build, run_once, types_of


def round_trip(value):
    encoded, arrays = codec.encode(value, "constants")
    return codec.decode(json.loads(json.dumps(encoded, allow_nan=False)), arrays.__getitem__)


def described(program):
    return [(line, instruction and instruction.site) for line, instruction in listing(program)]


def test_every_op_and_its_gradient_survive():
    for case in (parameter.values[0] for parameter in CASES):
        program = lower(build(with_gradients(case) if varying(case) else case.apply, types_of(draw(case)), 3))
        assert described(round_trip(program)) == described(program), str(case)


def test_a_training_program_survives_with_its_sites_and_constants():
    program = make(mlp(batch_norm=True), replicas=2, shard=True, batches=2).getIr()
    copy = round_trip(program)
    assert (described(copy), copy.execution) == (described(program), program.execution)
    assert copy.constants.keys() == program.constants.keys()


def test_values_that_compare_equal_stay_distinct():
    ops = [Full(TensorType((), FLOAT32), x) for x in (0.0, -0.0, 0, False, np.float32(0), float("nan"), -np.inf)]
    assert repr(round_trip(ops)) == repr(ops)
    program = lower(build(lambda: [op() for op in ops], [], 1))
    for ours, theirs in zip(run_once(Engine(round_trip(program)), []), run_once(Engine(program), []), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("name", ["os.system", "eval", "op:Missing", "op:custom.Missing", "Full"])
def test_an_unknown_class_is_refused(name):
    with pytest.raises(popart_exception, match=r"unknown class|is not defined"):
        codec.decode({"objects": [[name, {}]], "root": {"$object": 0}}, {}.__getitem__)


def test_an_attribute_that_is_not_plain_data_is_refused():
    with pytest.raises(popart_exception, match=r"Cannot store a builtins\.function"):
        codec.encode(replace(Full(TensorType((), FLOAT32), 0), value=lambda: 0), "constants")
