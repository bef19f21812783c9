"""Moving averages of weights, which a model asks for in its forward pass but which follow each weight update."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.graph import Tensor
from ipusim.op import Composite
from ipusim.ops.shape import Identity
from ipusim.site import Site
from ipusim.state import Variable
from ipusim.types import FLOAT32, TensorType, check
from ipusim.value import Value
from poprep.compiler.training.editing import assign
from poprep.compiler.training.model import Model
from poprep.compiler.training.run import Run
from poprep.compiler.training.sharding import add_state, own_shard, shard_grouping, variable_of, whole
from poprep_collectives import Grouping


class MovingAverage(Composite, abstract=True):
    """Asks for `average = factor * average + (1 - factor) * weight` after each update. It returns the old average."""

    effect = "moving_average"
    differentiable = False

    def expand(self, weight: Value, average: Value, factor: Value) -> Value:
        check(weight.shape == average.shape, f"A weight of {weight.type} cannot have an average of {average.type}.")
        check(factor.type.size == 1, f"The factor of a moving average must be one number, but it is {factor.type}.")
        return average


@dataclass
class Average:
    """Three variables, and where the forward pass asked for the average."""

    weight: Tensor
    average: Tensor
    factor: Tensor
    site: Site


def find_averages(model: Model) -> list[Average]:
    """Afterwards each micro-batch leaves the factors in variables, so the last micro-batch's count."""
    graph, averages, factors = model.graph, [], dict[Tensor, Tensor]()
    for node in [node for node in graph.schedule() if isinstance(node.op, MovingAverage)]:
        weight, average, factor = node.inputs
        if factor not in factors:
            name, everyone = model.ir.unique_name("movingAverageFactor"), Grouping.strided(model.ir.replicas)
            variable = Variable(name, TensorType((), FLOAT32), everyone, role="accumulator")
            factors[factor] = add_state(model, variable, 0)
            with graph.building(node.site):
                assign(factors[factor], factor.reshape(()).astype(FLOAT32))
        averages.append(Average(_variable(weight), _variable(average), factors[factor], node.site))
    return averages


def update_averages(run: Run, averages: list[Average]) -> None:
    """Add the averages' updates to the end of the run's batch."""
    for each in averages:
        stage = each.site.stage if run.accumulation is None else None
        with run.batch.building(Site(ipu=each.site.ipu, stage=stage, phase=each.site.phase, part="update")):
            old, weight = (whole(x).astype(FLOAT32) for x in (each.average, each.weight))
            new = (old * each.factor + weight * (1 - each.factor)).astype(each.average.dtype)
            grouping = shard_grouping(variable_of(each.average))
            assign(each.average, own_shard(new, grouping) if grouping else new)


def _variable(x: Tensor) -> Tensor:
    """A frozen weight is read through an op that stops its gradient."""
    while x.producer and isinstance(x.producer.op, Identity):
        x = x.producer.inputs[0]
    check(x.variable, f"ExpMovAvg takes two weights of the model, but '{x.id}' is not one. Pass them as they are.")
    return x
