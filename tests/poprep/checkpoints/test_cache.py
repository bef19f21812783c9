"""A hit must change no result, and anything doubtful must be a miss."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ipusim
import popart
import poprep
import popxl
from poprep.files.container import Container
from poprep.session.executable_file import read_program
from poprep.session.identity import Identity
from popxl import ops
from tests.frontends.popart.sessions import floats, prepared, run
from tests.poprep.checkpoints.sessions import adam, damage, make, mlp, on_device, ready, steps
from tests.poprep.checkpoints.test_damage import rewrite_manifest


@pytest.fixture
def cache(tmp_path):
    return {"enableEngineCaching": True, "cachePath": tmp_path / "cache"}


def hit(session):
    return poprep.executable_info(session).hit


def modules_run(work):
    names = set()
    # A settings object's generated constructor is no work.
    sys.setprofile(
        lambda frame, *_: frame.f_code.co_filename == "<string>" or names.add(frame.f_globals.get("__name__"))
    )
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


def popxl_session(folder, constant=2.0, start=1.0, op=ops.mul, device="ipu_hw"):
    ir = popxl.Ir(2)
    ir._pb_ir.getSessionOptions().enableEngineCaching, ir._pb_ir.getSessionOptions().cachePath = True, folder
    with ir.main_graph:
        v = popxl.variable(start, name="v")
        body = ir.create_graph(lambda x: op(x, popxl.constant(constant)), v)
        (y,) = ops.repeat(body, 2, v)
        ops.host_store(popxl.d2h_stream((), popxl.float32), ops.collectives.replicated_all_reduce(y))
    return popxl.Session(ir, device)


def result(session):
    with session:
        (array,) = session.run().values()
    return hit(session), array[0]


def test_a_hit_skips_conversion_transforms_and_lowering(cache, tmp_path):
    skipped = {"poprep.onnx.importer", "poprep.compiler.autodiff", "poprep.compiler.training.step", "ipusim.lowering"}
    model = mlp()
    assert modules_run(lambda: ready(make(model, **cache))) >= skipped
    assert not modules_run(lambda: ready(make(model, **cache))) & skipped
    assert ["ipusim.lowering" in modules_run(lambda: popxl_session(tmp_path)) for _ in range(2)] == [True, False]


def test_popxl_takes_all_values_from_its_ir(tmp_path):
    assert result(popxl_session(tmp_path)) == (False, 8)
    assert result(popxl_session(tmp_path, constant=3.0, start=5.0)) == (True, 90)
    assert result(popxl_session(tmp_path, op=ops.add)) == (False, 10)
    assert poprep.executable_info(popxl_session(tmp_path, device="ipu_model")).path is None


def test_constant_weights_come_from_the_current_model(cache):
    first, second = (ready(make(mlp(seed), None, **cache)) for seed in (0, 1))
    assert hit(second)
    assert steps(first, 0, 1) != steps(second, 0, 1) == steps(ready(make(mlp(1), None)), 0, 1)


def test_values_that_were_folded_are_hashed(cache):
    def session(shape, offset=0.0, scale=1.0):
        builder = popart.Builder()
        x = builder.addInputTensor("FLOAT", [4], "x")
        x = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(floats(scale), "scale")])
        x = builder.aiOnnx.add([x, builder.aiOnnx.constant(floats(offset))])
        y = builder.aiOnnx.reshape([x, builder.addInitializedInputTensor(np.array(shape), "shape")])
        session = prepared(builder, [y], **cache)
        return hit(session), run(session, x=floats(1, 2, 3, 4))[y].tolist()

    assert session([2, 2]) == (False, [[1, 2], [3, 4]])
    assert session([1, 4]) == (False, [[1, 2, 3, 4]])
    assert session([2, 2], scale=2) == (True, [[2, 4], [6, 8]])
    assert session([1, 4], offset=1) == (False, [[2, 3, 4, 5]])
    assert len(list(cache["cachePath"].iterdir())) == 3


@pytest.mark.parametrize("with_variables", [True, False])
def test_initial_state_follows_the_current_weights_and_optimizer(cache, with_variables):
    def session(seed, **fields):
        values = {"defaultMomentum": (0.5, True), "defaultWeightDecay": (0.1 + seed, False)}
        return ready(make(mlp(seed), popart.SGD(values), enableVariablesCaching=with_variables, **fields))

    session(0, **cache)
    warm, cold = session(1, **cache), session(1)
    assert hit(warm) and on_device(warm) == on_device(cold)
    assert steps(warm, 0, 2) == steps(cold, 0, 2)


def test_state_from_one_model_does_not_reach_another(cache, tmp_path):
    scaling = popart.AutomaticLossScalingSettings(True, updatePeriod=2)
    model, optimizer = mlp(dtype=np.float16), adam(lossScaling=(2.0, False))
    for name, fields in {"plain": {}, "scaled": {"automaticLossScalingSettings": scaling}}.items():
        fresh = ready(make(model, optimizer, **fields))
        initial = on_device(fresh)
        steps(fresh, 0, 1)
        fresh.modelToHost(tmp_path / name)
        ready(make((tmp_path / name, model[1]), optimizer, **fields, **cache))
        for _ in range(2):
            session = ready(make(model, optimizer, **fields, **cache))
            assert on_device(session) == initial
        assert hit(session)


@pytest.mark.parametrize("part", ["manifest", "program", "variables/w1", "truncated", "version", "release", "kind"])
def test_a_damaged_or_foreign_entry_is_a_miss_and_is_replaced(cache, part):
    first = ready(make(**cache))
    path = poprep.executable_info(first).path
    if part == "truncated":
        path.write_bytes(path.read_bytes()[:-1])
    elif part == "version":
        rewrite_manifest(path, lambda manifest: manifest.update(version=2))
    elif part == "release":
        rewrite_manifest(path, lambda manifest: manifest["identity"].update(release="0.0.1"))
        make().loadExecutable(path)
    elif part == "kind":
        path.unlink()
        poprep.save_checkpoint(first, path)
    else:
        damage(path, part)
    second = ready(make(**cache))
    assert (hit(second), hit(make(**cache))) == (False, True)
    assert steps(second, 0, 1) == steps(first, 0, 1)


def test_the_hash_follows_the_source_and_not_where_it_is_installed(tmp_path):
    def hash_with_the_copy():
        code = "from poprep.session.identity import Identity; print(Identity({}).hash)"
        return int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))

    copy = shutil.copytree(Path(ipusim.__file__).parent, tmp_path / "ipusim")
    assert hash_with_the_copy() == Identity({}).hash
    with (copy / "lowering.py").open("a") as file:
        file.write("# Another commit.\n")
    assert hash_with_the_copy() != Identity({}).hash


def test_a_miss_opens_no_entry_of_another_model(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(
        "poprep.session.cache.Container", lambda path, kind: opened.append(path) or Container(path, kind)
    )
    paths = [poprep.executable_info(popxl_session(tmp_path, op=op)).path for op in (ops.add, ops.sub, ops.mul)]
    assert opened == []
    assert hit(popxl_session(tmp_path, op=ops.sub)) and opened == [paths[1]]


def test_a_model_without_its_weights_neither_fills_the_cache_nor_reads_it(tmp_path):
    with poprep.without_weights():
        popxl_session(tmp_path)
    assert not hit(popxl_session(tmp_path))
    with poprep.without_weights():
        assert not hit(popxl_session(tmp_path))


def test_a_cache_that_cannot_be_written_only_warns(cache, caplog):
    cache["cachePath"].touch()
    with caplog.at_level(logging.WARNING):
        assert steps(ready(make(**cache)), 0, 1) == steps(ready(make()), 0, 1)
    assert "was not cached" in caplog.text


def test_what_the_hash_covers(tmp_path):
    def hash_of(**arguments):
        return poprep.executable_info(make(**arguments)).hash

    def offline(**options):
        return popart.DeviceManager().createOfflineIPUDevice(options)

    off_chip = popart.TensorLocation(popart.TensorStorage.OffChip)
    same = [{}, {"model": mlp(seed=1)}, {"cachePath": tmp_path}, {"compileEngine": False}, {"device": offline()}]
    assert len({hash_of(**arguments) for arguments in same}) == 1
    others = [
        {},
        {"model": mlp(dropout=False)},
        {"model": mlp(shapes={"w1": (5, 2), "w2": (2, 3)})},
        {"replicas": 2},
        {"batches": 2},
        {"optimizer": None},
        {"optimizer": None, "constantWeights": False},
        {"tensorLocationSettingsOverride": {"w1": off_chip}},
        {"weightTensorLocationSettings": popart.TensorLocationSettings(off_chip)},
        {"engineOptions": {"opt.enableInlining": "true"}},
        {"device": offline(ipuVersion="ipu21")},
        {"device": offline(numIPUs=2)},
    ]
    assert len({hash_of(**arguments) for arguments in others}) == len(others)


def test_the_environment_turns_the_cache_on_for_ipus_only(tmp_path, monkeypatch):
    monkeypatch.setenv("POPART_CACHE_DIR", str(tmp_path))
    on_cpu = ready(make(device=popart.DeviceManager().createCpuDevice()))
    assert (poprep.executable_info(on_cpu).path, list(tmp_path.iterdir())) == (None, [])
    with pytest.raises(popart.popart_exception, match="Executables for device type cpu cannot be saved"):
        on_cpu.saveVariables(tmp_path)
    assert [hit(ready(make())) for _ in range(2)] == [False, True]


def test_updating_the_engine_cache_finds_what_another_session_wrote(cache):
    waiting = make(**cache)
    written = poprep.executable_info(ready(make(**cache))).path.stat()
    waiting.updateEngineCache()
    assert poprep.executable_info(ready(waiting)).path.stat().st_ino == written.st_ino


def test_poplar_reports_fail_after_a_hit(cache):
    ready(make(**cache))
    with pytest.raises(popart.popart_exception, match="Unable to get reports when using a cached executable"):
        ready(make(**cache)).getReport()


def test_a_file_without_popart_metadata_holds_a_program_but_serves_no_session(cache):
    path = cache["cachePath"] / "bare"
    make().saveExecutable(path, savePopartMetadata=False)
    assert "w1" in read_program(path).variables and not hit(make(**cache))
    with pytest.raises(popart.popart_exception, match="savePopartMetadata"):
        make().loadExecutable(path)


def test_an_edited_custom_op_is_a_miss(tmp_path):
    def define(**methods):
        return type("CachedScaling", (poprep.CustomOp,), {"__module__": __name__, **methods})()

    assert result(popxl_session(tmp_path, op=define(forward=lambda self, x, y: x * y))) == (False, 8)
    assert result(popxl_session(tmp_path, op=define(forward=lambda self, x, y: x * y))) == (True, 8)
    assert result(popxl_session(tmp_path, op=define(expand=lambda self, x, y: x + y))) == (False, 10)
