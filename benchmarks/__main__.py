"""`make bench`: measure every target, and print each ratio beside it."""

import argparse
import importlib

SECTIONS = [
    "peers",
    "real_jobs",
    "neighbours",
    "scaling",
    "compile_time",
    "all_reduce",
    "minilm",
    "poptorch_gpt2",
    "llama_plan",
    "waiting",
    "checkpoints",
    "memory",
    "many_tensors",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
chosen = parser.parse_args().sections or SECTIONS
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no section named {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
for section in chosen:
    print(f"\n== {section}", flush=True)
    importlib.import_module(f"benchmarks.{section}").main()
