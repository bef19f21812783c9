"""Elementwise ops, reductions and losses."""

from popxl.ops.math.arithmetic import add, nll_loss, relu, scaled_add_, softmax, sqrt
