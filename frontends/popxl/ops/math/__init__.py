"""Elementwise ops, reductions and losses."""

from popxl.ops.math.activations import *
from popxl.ops.math.arithmetic import *
from popxl.ops.math.casts import *
from popxl.ops.math.logic import *
from popxl.ops.math.printing import *
from popxl.ops.math.reductions import *
from popxl.ops.negative_log_likelihood import nll_loss, nll_loss_with_softmax_grad
