"""The steps from which optimizers are written. Those that end in `_` update `t` in place, and return an alias of it.

A factor is a number or a tensor of one element. Inputs may mix float16 and float32: each step computes in float32.
"""

from __future__ import annotations

from typing import Any

from ipusim.ops.arithmetic import Decay, Square, scale, scaled_add
from ipusim.ops.elementwise import Minimum, Sqrt, where, widened
from ipusim.ops.gather import Scatter
from ipusim.ops.ranges import in_range
from ipusim.types import FLOAT32
from ipusim.value import Value, full, zeros_like
from popxl.building import Rule, apply, apply_in_place, flattened_to
from popxl.ops.math.rules import with_factors
from popxl.ops.utils import handle_negative_axis
from popxl.tensor import Tensor

Factor = float | Tensor


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """`t += f * X`."""
    return _update(scaled_add, t=t, X=X, keep=1, f=1 if f is None else f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    """`t += f * X**2`."""
    return _update(lambda old, x, f: scaled_add(old, Square()(widened(x)), 1, f), t=t, X=X, f=f)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """Turn the mean of `step` values into the mean of those and `X`. The caller advances `step`.

    At step 0, what `t` held is forgotten, even if it was not finite.
    """

    def rule(old: Value, x: Value, step: Value | float) -> Value:
        count = _number(step)
        kept = Decay()(old.astype(FLOAT32), count / (count + 1))
        return scaled_add(kept, x, 1, 1 / (count + 1)).astype(old.dtype)

    return _update(rule, t=t, X=X, step=step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`t = f * t + (1 - f) * X`."""
    return _update(_moving_average, t=t, X=X, f=f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`t = f * t + (1 - f) * X**2`."""
    return _update(lambda old, x, f: _moving_average(old, Square()(widened(x)), f), t=t, X=X, f=f)


def sparse_accumulate_(
    t: Tensor, X: Tensor, indices: Tensor, axis: int = 0, f: Factor | None = None, W: Tensor | None = None
) -> Tensor:
    """Add `f * X` to the slices of `t` that `gather(t, indices, axis)` would read. `W` only hints at a tile layout."""
    add = Scatter(handle_negative_axis(t, axis), reduction="add")

    def rule(old: Value, x: Value, indices: Value, f: Value | float) -> Value:
        x = flattened_to(x, (*old.shape[: add.axis], *indices.shape, *old.shape[add.axis + 1 :]))
        indices = in_range(indices, old.shape[add.axis], wraps=True)
        return add(old, indices, scale(widened(x), f).astype(old.dtype))

    return _update(rule, t=t, X=X, indices=indices, f=1 if f is None else f)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """`t *= f`. The number 0 also clears NaNs and infinities."""
    return _update(lambda old, f: zeros_like(old) if f == 0 else scale(old, f), t=t, f=f)


def accumulator_zero_(t: Tensor) -> Tensor:
    """Set `t` to zero in place, even where it is NaN or infinite."""
    return accumulator_scale_(t, 0)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """Overwrite `t` with `X`, which has the same dtype and number of elements."""
    return apply_in_place(lambda old, new: new, t=t, X=X)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """Return `m / (sqrt(v) + epsilon) + weight_decay * weight`, where m and v are the two moments.

    The result has the dtype of `weight` if there is weight decay, and otherwise that of `m`.
    Given `time_step`, this first adds 1 to it in place, and then corrects `m` and `v` for their bias.
    """
    _check_decay(weight, weight_decay)
    if time_step is not None and (beta1 is None or beta2 is None):
        raise ValueError("Bias correction requires both beta1 and beta2 to not be None. Give both, or no time_step.")

    def direction(m: Value, v: Value, step: Value | None, b1: Any, b2: Any, eps: Any) -> Value:
        return _unbiased(m, b1, step) / (Sqrt()(_unbiased(v, b2, step)) + _number(eps))

    moments = acc_first_order, acc_second_order
    return _updater(direction, *moments, weight, time_step, weight_decay, beta1=beta1, beta2=beta2, epsilon=epsilon)


def lamb_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """The same term as `adam_updater`. Lamb differs in the trust ratio, which `adam_var_update` applies."""
    return adam_updater(acc_first_order, acc_second_order, weight, time_step, weight_decay, beta1, beta2, epsilon)


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """As `adam_updater`, but `time_step` is required, and the divisor is `v + epsilon` with no correction."""
    _check_decay(weight, weight_decay)
    if time_step is None:
        raise ValueError("AdaMax requires time_step to not be None. Pass a variable that starts at 0.")

    def direction(m: Value, v: Value, step: Value, b1: Any, eps: Any) -> Value:
        return _unbiased(m, b1, step) / (v.astype(FLOAT32) + _number(eps))

    moments = acc_first_order, acc_second_order
    return _updater(direction, *moments, weight, time_step, weight_decay, beta1=beta1, epsilon=epsilon)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """Lamb's update, in place: `t -= learning_rate * min(sqrt(r1), max_weight_norm) / sqrt(r2) * x`.

    `r1` and `r2` are the `lamb_square` of `t` and of `x`. The ratio is 1 if any of its three parts is 0.
    """

    def rule(old: Value, x: Value, r1: Value, r2: Value, rate: Any, limit: Any) -> Value:
        weight_norm, update_norm = Sqrt()(_number(r1)), Sqrt()(_number(r2))
        if limit is not None:
            weight_norm = Minimum()(weight_norm, _number(limit))
        defined = Minimum()(weight_norm, update_norm) > 0
        ratio = where(defined, weight_norm, 1) / where(defined, update_norm, 1)
        return scaled_add(old, x, 1, -ratio if rate is None else -ratio * _number(rate))

    return _update(rule, t=t, x=x, r1=r1, r2=r2, learning_rate=learning_rate, max_weight_norm=max_weight_norm)


def _update(rule: Rule, **arguments: Any) -> Tensor:
    return with_factors(apply_in_place, rule, **arguments)


def _updater(
    direction: Rule, m: Tensor, v: Tensor, weight: Tensor | None, step: Tensor | None, decay: Any, **factors: Any
) -> Tensor:
    def rule(m: Value, v: Value, weight: Value | None, step: Value | None, decay: Any, *factors: Any) -> Value:
        term = direction(m, v, step, *factors)
        return scaled_add(term, weight, 1, decay).astype(weight.dtype) if weight and decay else term.astype(m.dtype)

    if step is not None:
        step = apply_in_place(lambda old: old + 1, time_step=step)
        assert step._core.producer is not None
        del step._core.producer.notes["function"]  # Upstream's one op stands for the update that follows.
    tensors = {"acc_first_order": m, "acc_second_order": v, "weight": weight, "time_step": step}
    return with_factors(apply, rule, **tensors, weight_decay=decay, **factors)


def _check_decay(weight: Tensor | None, weight_decay: Factor | None) -> None:
    if weight is None and weight_decay is not None and (isinstance(weight_decay, Tensor) or weight_decay):
        raise ValueError("Weight decay requires weight to not be None. Pass the weight, or no weight_decay.")


def _number(factor: Value | float) -> Value:
    return factor.astype(FLOAT32).reshape(()) if isinstance(factor, Value) else full((), FLOAT32, factor)


def _moving_average(old: Value, x: Value, f: Value | float) -> Value:
    return scaled_add(old, x, f, 1 - (_number(f) if isinstance(f, Value) else f))


def _unbiased(moment: Value, beta: Value | float, step: Value | None) -> Value:
    moment = moment.astype(FLOAT32)
    return moment if step is None else moment / (1 - _number(beta) ** _number(step))
