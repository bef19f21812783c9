import dataclasses
import warnings

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.errors import popart_exception
from ipusim.op import OPS
from poprep.compiler.custom import definitions_digest
from poprep.session.codec import find_op
from poprep.testing import run_on_ranks
from tests.frontends.popart.sessions import floats, on_device, prepared, run
from tests.frontends.popxl.programs import per_replica, store, values


@pytest.fixture(autouse=True)
def forget_the_ops_of_each_test():
    before = {name: op for name, op in OPS.items() if name.startswith("custom.")}
    yield
    for name in [name for name in OPS if name.startswith("custom.")]:
        del OPS[name]
    OPS.update(before)


@pytest.fixture
def ir():
    made = popxl.Ir()
    with made.main_graph:
        yield made


class LeakyRelu(poprep.CustomOp):
    """Named like a built-in op on purpose, but with a slope on the other side."""

    alpha: float = 2.0

    def forward(self, x):
        return np.where(x > 0, self.alpha * x, x)

    def backward(self, dy, x, y):
        return np.where(x > 0, self.alpha * dy, dy)


class Extremes(poprep.CustomOp):
    """The scaled maximum, its position, and the sum."""

    def infer(self, x, factor):
        return poprep.TensorType((), x.dtype), poprep.TensorType((), np.int32), poprep.TensorType((), x.dtype)

    def forward(self, x, factor):
        return x.max() * factor, x.argmax(), x.sum()

    def backward(self, dys, x, factor, peak, position, total):
        return dys[0] * factor * (np.arange(len(x)) == position) + dys[2], None


def gradients(function, *inputs):
    """The gradients of the function's first output, seeded with ones."""
    graph = popxl.gir().create_graph(function, *inputs)
    info = popxl.transforms.autodiff(graph, grads_provided=graph.outputs[:1])
    call = popxl.ops.call_with_info(graph, *inputs)
    seed = popxl.constant(np.ones(graph.outputs[0].shape, np.float32))
    return popxl.ops.call(info.graph, seed, inputs_dict=info.inputs_dict(call))


def model(name="LeakyRelu", attributes=None, outputs=1):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2], "x")
    product = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(floats(1, -1), "w")])
    return builder, builder.customOp(name, 1, "com.example", [product], attributes or {}, outputs)[0]


def test_popxl_runs_an_op_and_its_gradient(ir):
    x, op = popxl.variable([-1.0, 2.0]), LeakyRelu(alpha=3)
    assert values(op(x), *gradients(lambda x: op(x), x)) == [[-1, 6], [1, 3]]


def test_several_outputs_and_gradients_that_are_missing(ir):
    x, factor = popxl.variable([1.0, 5.0, 2.0]), popxl.variable(3.0)
    assert values(*Extremes()(x, 3)) == [15, 1, 8]
    assert values(*gradients(lambda x, f: Extremes()(x, f)[0], x, factor)) == [[0, 3, 0], 0]


def test_a_gradient_can_be_made_of_other_ops(ir):
    class Cube(poprep.CustomOp):
        def forward(self, x):
            return x**3

        def grad(self, dy, x, y):
            return LeakyRelu(1)(3 * x * x * dy)

    assert values(*gradients(lambda x: Cube()(x), popxl.variable([2.0, -1.0]))) == [[12, 3]]


def test_float16_is_computed_in_float32_and_rounded(ir):
    class Third(poprep.CustomOp):
        def forward(self, x):
            return x * 65536 / 65536 / 3

    y = Third()(popxl.variable([2.0], popxl.float16))
    assert values(popxl.ops.cast(y, popxl.float32)) == [[float(np.float16(2 / 3))]]


def test_popart_trains_through_an_op_and_keeps_the_built_in_one_of_that_name():
    builder, y = model(attributes={"alpha": 4.0})
    built_in = builder.aiOnnx.leakyrelu([y], alpha=0.5)
    assert builder.getTensorShape(y) == [2]
    session = prepared(builder, [y, built_in], loss=builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum))
    anchors = run(session, x=floats(1, 2))
    assert (anchors[y].tolist(), anchors[built_in].tolist()) == ([4, -2], [4, -1])
    assert on_device(session) == [-3, -3]


def test_each_rank_runs_its_own_replicas():
    def job():
        with popxl.Ir(4).main_graph:
            x = per_replica(np.float32([[1], [-2], [3], [-4]]))
            (dx,) = gradients(lambda x: LeakyRelu()(x), x)
            return values(LeakyRelu()(x), popxl.ops.collectives.replicated_all_reduce(dx))

    assert run_on_ranks(job, 2) == [[[[2], [-2], [6], [-4]], [[6]] * 4]] * 2


def test_a_class_that_is_sent_to_the_ranks_serves_their_onnx_nodes():
    def job():
        builder, y = model(LeakyRelu.__name__, {"alpha": 3.0})
        return run(prepared(builder, [y], replicas=2), x=floats([1, 2], [-3, -4]))[y].tolist()

    assert run_on_ranks(job, 2) == [[[3, -2], [-3, 12]]] * 2


def test_the_cache_holds_an_op_until_its_definition_changes(tmp_path):
    def train():
        builder, y = model("Edited")
        loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
        session = prepared(builder, [y], loss=loss, enableEngineCaching=True, cachePath=str(tmp_path))
        run(session, x=floats(1, 1))
        return poprep.executable_info(session).deserialized, on_device(session)

    class Edited(LeakyRelu):
        pass

    assert [train(), train()] == [(False, [-1, -2]), (True, [-1, -2])]

    class Edited(LeakyRelu):  # noqa: F811
        def grad(self, dy, x, y):
            return dy * 5

    assert train() == (False, [-4, -6])


def test_the_digest_follows_defaults():
    def digest(default):
        class Defaulted(LeakyRelu):
            alpha: float = default

        return definitions_digest()

    assert digest(1.0) == digest(1.0) != digest(2.0)


def test_the_digest_follows_captured_numbers():
    def digest(factor):
        class Captured(LeakyRelu):
            def grad(self, dy, x, y):
                return dy * factor

        return definitions_digest()

    assert digest(1.0) == digest(1.0) != digest(2.0)


def activation(function):
    class Activation(poprep.CustomOp):
        def forward(self, x):
            return function(x)

    return Activation()


class Hidden(poprep.CustomOp):
    factor: float = dataclasses.field(default=1.0, repr=False, compare=False)

    def __repr__(self):
        return "Hidden"

    def forward(self, x):
        return x * self.factor


class Unlisted(poprep.CustomOp):
    def __init__(self, function):
        object.__setattr__(self, "function", function)

    def forward(self, x):
        return self.function(x)


def test_ops_that_look_alike_keep_their_own_values(ir):
    x = popxl.variable(4.0)
    alike = [activation(np.sqrt), activation(np.square), Hidden(2), Hidden(3), Unlisted(np.sqrt), Unlisted(np.negative)]
    assert values(*(op(x) for op in alike)) == [2, 16, 8, 12, 2, -4]


def test_the_cache_tells_apart_fields_that_a_repr_hides(tmp_path):
    def result(factor):
        ir = popxl.Ir()
        options = ir._pb_ir.getSessionOptions()
        options.enableEngineCaching, options.cachePath = True, str(tmp_path)
        with ir.main_graph:
            stream = store(Hidden(factor)(popxl.variable(1.0)))
        with popxl.Session(ir, "ipu_hw") as session:
            return session.run()[stream]

    assert [result(2.0), result(3.0)] == [2, 3]


def test_attributes_become_plain_data():
    class Sized(poprep.CustomOp):
        sizes: tuple
        dtype: np.dtype

    assert vars(Sized([np.int64(1), [2]], np.float16)) == {"sizes": (1, (2,)), "dtype": np.dtype("float16")}
    with pytest.raises(popart_exception, match=r"'sizes' of Sized is of type ndarray.*as an input"):
        Sized(np.ones(2), None)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.ones(3), r"returned float64\[3\] for output 0, which is int32\[2\]"),
        (np.ones(2), r"returned float64\[2\] for output 0, which is int32\[2\]"),
        (1, r"returned int64\[\] for output 0"),
        (None, "returned None. Does it lack a `return`"),
        ((np.ones(2), np.ones(2)), "returned 2 values. Return one for each output: 1"),
    ],
)
def test_a_wrong_result_names_the_op_and_the_line(ir, result, message):
    class Wrong(poprep.CustomOp):
        def forward(self, x):
            return result

    with pytest.raises(popart_exception, match=rf"Wrong.forward {message}.*test_custom.py:\d+"):
        values(Wrong()(popxl.variable([1, 2])))


def test_a_wrong_gradient_is_refused(ir):
    class Summing(LeakyRelu):
        def backward(self, dy, x, y):
            return dy.sum()

    with pytest.raises(popart_exception, match=r"Summing.backward returned float32\[\] for input 0, which is"):
        values(*gradients(lambda x: Summing()(x), popxl.variable([1.0, 2.0])))


def test_a_kernel_cannot_write_to_its_input(ir):
    class Clobber(poprep.CustomOp):
        def forward(self, x):
            x += 1
            return x

    store(Clobber()(popxl.variable([1.0])))
    with popxl.Session(ir) as session, pytest.raises(ValueError, match="read-only"):
        session.run()


def test_incomplete_definitions_and_wrong_calls(ir):
    class Empty(poprep.CustomOp):
        pass

    class Untyped(LeakyRelu):
        def infer(self, x):
            return x.shape

    class OneWay(poprep.CustomOp):
        def forward(self, x):
            return x

    class Stop(OneWay):
        differentiable = False

    x = popxl.variable([1.0, 2.0])
    with pytest.raises(popart_exception, match="Empty needs a `forward`"):
        Empty()(x)
    with pytest.raises(popart_exception, match=r"Untyped.infer returned \(2,\). Return a poprep.TensorType"):
        Untyped()(x)
    with pytest.raises(popart_exception, match=r"OneWay.forward\(x\) cannot take the inputs, which are 2"):
        OneWay()(x, x)
    with pytest.raises(TypeError, match=r"takes PopXL tensors, but got \['ndarray'\]"):
        OneWay()(np.ones(2))
    assert values(*gradients(lambda x: Stop()(x) * x, x)) == [[1, 2]]
    with pytest.raises(popart_exception, match=r"OneWay has no gradient. Give it a `backward`"):
        gradients(lambda x: OneWay()(x), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Missing",), r"(?s)Missing.*Python definition"),
        (("LeakyRelu", {"beta": 1.0}), r"has the attributes \['alpha'\], but the node also gives \['beta'\]"),
        (("Demanding",), r"needs the attributes \['size'\]"),
        (("LeakyRelu", {}, 2), "The node has 2 outputs, but LeakyRelu.infer gives the types of 1"),
    ],
)
def test_nodes_that_do_not_fit(arguments, message):
    class Demanding(poprep.CustomOp):
        size: int

    builder, y = model(*arguments)
    with pytest.raises(popart_exception, match=message):
        prepared(builder, [y])


def test_ops_are_found_by_their_stored_names():
    assert find_op(LeakyRelu().name) is LeakyRelu is not find_op("LeakyRelu")
    assert find_op("addons.RotaryPosEmbed").__module__ == "poprep.addons.ops.layers"
    with pytest.raises(popart_exception, match=r"custom op Missing is not defined.*help\(poprep.CustomOp\)"):
        find_op("custom.Missing")


def test_two_modules_that_use_one_name_get_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        type("LeakyRelu", (poprep.CustomOp,), {"__module__": __name__})
    with pytest.warns(UserWarning, match="LeakyRelu of elsewhere replaces that of"):
        type("LeakyRelu", (poprep.CustomOp,), {"__module__": "elsewhere"})
