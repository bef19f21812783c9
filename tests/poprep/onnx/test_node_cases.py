"""ONNX's own tests of single nodes: each passes, or is refused or differs for a reason that the manual gives."""

import re
import warnings
from collections import Counter

import onnx
import pytest

from tests.poprep.onnx.node_cases import outcome

NEWEST_OPSET = 29
# By the case's name. docs/compatibility.md explains each of these.
DIFFERENCES = [
    r"bernoulli|training_dropout",  # The expected values are NumPy's random numbers.
    r"logsoftmax_small_log_probability|sce_small_loss",  # Less than one rounding error of 1 becomes 0.
    r"attention_4d_causal_fp16",  # One unit in the last place: sums are taken in float32.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",  # Taps beyond the padding.
]
if onnx.__version__.startswith("1.23."):  # onnx 1.24 corrected these cases, and poprep passes them there.
    DIFFERENCES.append(r"maxunpool_export_with_output_shape|resize_downsample_scales_(linear|cubic)_align_corners")
# By the message.
REFUSALS = [
    r"A sequence or an optional is an input or an output",
    r"A Loop with scan outputs needs a constant trip count",
    r"A cast to FLOAT8E8M0 is not supported|A cast from \w+ to \w+ needs a scale",
    r"Optional seed attribute is not supported",
    r"The data type DOUBLE is not supported",
    r"Scan is supported from opset 9 on",
    r"an IPU computes it in int32",
    r"The model has ONNX opset [1-5]\.",
    r", ai\.onnx\.(ml|preview\.training) opset",
    r"  (String\w+|RegexFullMatch|TfIdfVectorizer|ImageDecoder|Optional\w*) \(",
    r"  (Compress|NonMaxSuppression|Unique) \(",  # The shape depends on the data.
    r"  (BitCast|DequantizePacked|MelWeightMatrix) \(",
]


def applies(case):
    """A case of a later opset tests a definition that poprep has not been written for."""
    return all(opset.version <= NEWEST_OPSET for opset in case.model.opset_import if opset.domain in ("", "ai.onnx"))


@pytest.mark.slow
def test_each_case_passes_or_has_a_known_reason(record_property):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Making the expected values overflows on purpose.
        from onnx.backend.test.case.node import collect_testcases

        cases = list(filter(applies, collect_testcases()))
    counts, unexplained = Counter(), {}
    for case in cases:
        result, reason = outcome(case)
        counts[result] += 1
        patterns, text = (DIFFERENCES, case.name) if result == "wrong" else (REFUSALS, reason)
        if result != "passed" and not re.search("|".join(patterns), text):
            unexplained[case.name] = f"{result}: {reason}"
    record_property("outcomes", dict(counts))
    assert unexplained == {}
    # The number of cases differs between releases of onnx. For 1.24 the manual gives the count.
    least = 2001 if onnx.__version__.startswith("1.24.") else max(0.85 * len(cases), 1000)
    assert counts["passed"] >= least, counts
