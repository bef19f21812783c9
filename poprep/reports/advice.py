"""Computed savings, as figures and as sentences."""

from __future__ import annotations

from typing import Any, get_args

from ipusim.cost import Estimate
from ipusim.cost.savings import MEMORY, Action, Saving, find_savings
from ipusim.devices import Link
from ipusim.program import Program
from poprep.reports.remedies import spelling
from poprep.reports.wording import duration, size
from poprep.session.protocol import FrontEnd

_ACTIONS: dict[Action, str] = {
    "shard": "Sharding the optimizer's state",
    "off_chip": "Moving the optimizer's state off chip",
    "on_chip": "Keeping the optimizer's state on chip",
    "recompute": "Recomputing activations",
    "together": "All of these together",
    "float16": "Sending float16 in place of float32",
    "accumulate": "Accumulating twice as many micro-batches for each update",
}


def advice_for(program: Program, estimate: Estimate, front_end: FrontEnd) -> list[dict[str, Any]]:
    """Return an entry for each change that would help, if the program does not fit or one link bounds it."""
    return [_entry(saving, front_end) for saving in find_savings(program, estimate)]


def advice_lines(figures: dict[str, Any]) -> list[str]:
    """Return a sentence for each saving, and one for each limit for which none was found."""
    if "advice" not in figures:  # A report.json from release 0.1.0.
        return []
    lines, helped = ([entry[key] for entry in figures["advice"]] for key in ("text", "resource"))
    if not figures["fits"] and MEMORY not in helped:
        lines.append("No change was found that would lower the highest peak.")
    if (link := figures["bound_by"]) in get_args(Link) and link not in helped:
        lines.append(f"No change was found that would take 1% off the {link} traffic, which bounds the step.")
    return lines


def _entry(saving: Saving, front_end: FrontEnd) -> dict[str, Any]:
    what = "the highest peak" if saving.resource == MEMORY else f"{saving.resource} traffic for a run's samples"
    text = f"{_ACTIONS[saving.action]} would take {size(saving.saved_bytes)} off {what}."
    entry: dict[str, Any] = {"action": saving.action, "resource": saving.resource, "saved_bytes": saving.saved_bytes}
    if after := saving.after:
        peaks = [ipu.peak_bytes for ipu in after.memory.ipus]
        fits = max(peaks) <= after.placement.system.chip.memory_bytes
        entry |= {"peak_bytes": peaks, "fits": fits, "expected_step_seconds": after.expected.seconds}
        text += (
            f" The peak would be {size(max(peaks))}, which {'fits' if fits else 'does not fit'}, and the expected "
            f"step {duration(after.expected.seconds)}."
        )
    option = spelling(saving.action, front_end)
    return entry | {"option": option, "text": f"{text} Use {option}." if option else text}
