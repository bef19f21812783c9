"""The backward pass and the weight updates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Tensor
from ipusim.ops.loss import FusedNegativeLogLikelihood, NegativeLogLikelihood
from ipusim.ops.normalization import FrozenBatchNorm
from ipusim.ops.softmax import Softmax
from ipusim.program import Execution
from ipusim.site import Site
from ipusim.state import Variable
from ipusim.types import FLOAT32, TensorType, is_float
from ipusim.value import Value, zeros_like
from poprep.compiler import reserved
from poprep.compiler.autodiff import backpropagate
from poprep.compiler.optimizers.base import WEIGHT
from poprep.compiler.optimizers.sgd import VELOCITY
from poprep.compiler.training.clipping import clip, clip_members
from poprep.compiler.training.editing import assign, walk
from poprep.compiler.training.loss_scaling import AutomaticLossScale, LossScale
from poprep.compiler.training.model import Model
from poprep.compiler.training.pipeline import check_single_restore
from poprep.compiler.training.placement import Extent
from poprep.compiler.training.run import Run
from poprep.compiler.training.settings import StepSettings
from poprep.compiler.training.sharding import add_state, variable_of
from poprep.compiler.training.staleness import Recomputer, delay_weights, stash_matmul_weights
from poprep.compiler.training.update import WeightUpdate
from poprep_collectives import Grouping

# PopART's names for a tensor at points of its update, by the variable that holds it afterwards.
_ALIASES = {
    reserved.UPDATED_VAR: WEIGHT,
    reserved.ACCL_TO_REDUCE: VELOCITY,
    reserved.ACCL_TO_UPDATE: VELOCITY,
    reserved.ACCL_FINAL_OUT: VELOCITY,
}


def find_loss(model: Model, name: str | None) -> Tensor:
    """Return the tensor of that name. Raise popart_exception unless it exists and has one element."""
    if (loss := model.tensors.get(name or "")) is None:
        raise popart_exception(f"Could not find loss tensor '{name}' in the model. Pass the id of an op's output.")
    if loss.type.size != 1:
        raise popart_exception(
            f"The loss is {loss.type}: reduce it with a loss op such as identityloss. Loss tensor, '{name}', must be "
            "a scalar tensor"
        )
    return loss


def fuse_softmax_losses(graph: Graph, loss: Tensor) -> None:
    """Give each likelihood loss on a softmax the formula that PopART uses where it also needs the gradient."""
    leads_to_loss = {loss}
    for outer in reversed(graph.schedule()):
        if leads_to_loss.isdisjoint(outer.outputs):
            continue
        leads_to_loss.update(outer.inputs)
        for node in (node for node in walk([outer]) if type(node.op) is NegativeLogLikelihood):
            if (source := node.inputs[0].producer) and isinstance(source.op, Softmax):
                node.op = FusedNegativeLogLikelihood()


def add_training(model: Model, run: Run, settings: StepSettings, extent: Extent) -> Execution:
    """Add the backward pass to the run's micro-batch, and the updates to its batch."""
    assert settings.optimizer
    loss = find_loss(model, settings.loss)
    if settings.automatic_scaling:
        loss_scale: LossScale = AutomaticLossScale(model, run, settings, loss)
    else:
        loss_scale = LossScale(run, settings.optimizer, loss, settings.float32_loss_scale)
    weights = [x for x in run.ir.variables() if variable_of(x).role == "weight" and is_float(x.dtype)]
    if unknown := sorted(settings.optimizer.specific.keys() - {*run.tensors, *run.ir.tensors}):
        raise popart_exception(
            f"The optimizer has specific values for {unknown}, which are not in the model. Give insertSpecific the "
            "ids that Builder.getTrainableTensorIds() lists."
        )
    read_as = {weight: run.gathered.get(weight, weight) for weight in weights}
    site = _reader_site(loss) if loss.producer is None else loss.producer.site
    site = Site(ipu=site.ipu, stage=site.stage, phase=site.phase, part="backward")
    gradients = _add_backward_pass(run, settings, loss_scale, list(read_as.values()), site, extent)
    loss_scale.watch(gradients)

    updates = [
        WeightUpdate(model, run, settings, loss_scale, weight, replace(extent.mirrored(_reader_site(x)), part="update"))
        for weight, x in read_as.items()
        if x in gradients
    ]
    stale = delay_weights(run, {update.weight: update.site for update in updates}) if settings.has_stale_weights else []
    site = replace(extent.mirrored(site), part="update")
    _accumulate(model, run, settings, {update: gradients[read_as[update.weight]] for update in updates}, site)
    _apply(run, settings, updates)
    loss_scale.adjust(site if run.accumulation is None else replace(site, stage=None))
    shards = [(u.accumulator.id, u.accumulator_shards) for u in updates if u.accumulator and u.accumulator_shards > 1]
    return Execution(accumulator_shards=tuple(shards), stale_weights=tuple(stale))


def _add_backward_pass(
    run: Run, settings: StepSettings, loss_scale: LossScale, weights: list[Tensor], site: Site, extent: Extent
) -> dict[Tensor, Tensor]:
    graph = run.micro_batch
    named = {name: run.gathered.get(x, x) for name, x in run.tensors.items()}
    anchored = [x for name, x in named.items() if reserved.GRADIENT + name in settings.anchors]
    # PopART differentiates every op before the loss, so it refuses these even where no weight needs their gradient.
    frozen = [node.inputs[0] for node in graph.nodes if isinstance(node.op, FrozenBatchNorm)]
    wanted = dict.fromkeys([*weights, *anchored, *frozen, *loss_scale.watched(weights)])
    if settings.has_stale_weights:
        stash_matmul_weights(graph)
    forward = graph.schedule()
    with graph.building(site):
        seed = loss_scale.seed()
    recomputer = Recomputer(graph, enabled=settings.has_stale_weights)
    gradients = backpropagate(forward, {loss_scale.loss: seed}, wanted, graph, forward_value=recomputer.value)
    if settings.placement.pipelining == "implicit":
        check_single_restore(graph, recomputer.is_needed)
    recomputer.finish()
    for node in graph.nodes:
        if node.site.part == "backward":
            node.site = extent.mirrored(node.site)
    for name, gradient in ((name, gradients[x]) for name, x in named.items() if x in gradients):
        run.tensors[reserved.GRADIENT + name] = gradient
        if gradient.producer and gradient.producer.site.part == "backward":
            graph.rename(gradient, reserved.GRADIENT + name)
    return gradients


def _reader_site(x: Tensor) -> Site:
    """Where the forward pass first reads `x`. The backward pass of that place completes its gradient."""
    sites = [node.site for node in x.consumers if node.site.part == "forward"] or [Site()]
    first = min(sites, key=lambda site: (site.stage or 0, site.phase or 0))
    home = x.variable.ipu if x.variable else x.producer.site.ipu if x.producer else None
    return Site(ipu=home, stage=first.stage, phase=first.phase)


def _accumulate(
    model: Model, run: Run, settings: StepSettings, gradients: Mapping[WeightUpdate, Tensor], site: Site
) -> None:
    counter = share = None
    if run.accumulation and settings.batching.reduction == "running_mean":
        type, everyone = TensorType((), FLOAT32), Grouping.strided(run.ir.replicas)
        counter = add_state(model, Variable(reserved.MICRO_BATCH_COUNTER, type, everyone, role="accumulator"), 0)
        with run.micro_batch.building(site):
            assign(counter, counter + 1)
            share = 1 / counter
    for update, gradient in gradients.items():
        with run.micro_batch.building(update.site):
            update.accumulate(gradient, share)
    run.end_micro_batch()
    if counter:
        with run.batch.building(replace(site, stage=None)):
            assign(counter, zeros_like(counter))


def _apply(run: Run, settings: StepSettings, updates: Sequence[WeightUpdate]) -> None:
    """Finish each weight as early as its clip group allows, so that few reduced gradients are alive at once."""

    def prepare(update: WeightUpdate) -> Value:
        with run.batch.building(update.applying):
            return update.rule.prepare(update)

    def finish(update: WeightUpdate, prepared: Value) -> None:
        with run.batch.building(update.applying):
            update.rule.apply(update, prepared)
        for prefix, name in _ALIASES.items():
            if name in update.variables:
                run.tensors[prefix + update.weight.id] = update.variables[name]

    groups = settings.optimizer.clipping if settings.optimizer else ()
    members = clip_members(groups, updates, run)
    clipped = {update for group in members for update in group}
    for update in (update for update in updates if update not in clipped):
        finish(update, prepare(update))
    for number, group in ((number, group) for number, group in enumerate(members) if group):
        for update, x in clip(run, number, groups[number].max_norm, {u: prepare(u) for u in group}).items():
            finish(update, x)
