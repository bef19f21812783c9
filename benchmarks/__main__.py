"""`make bench`: measure every target, and print each ratio beside it. A missed target gives status 1."""

import argparse
import importlib
import os
import sys

from benchmarks import sizes, targets

SECTIONS = [
    "peers",
    "real_jobs",
    "neighbours",
    "scaling",
    "compile_time",
    "all_reduce",
    "minilm",
    "poptorch_gpt2",
    "poptorch_guards",
    "models",
    "poptorch_compiling",
    "tracing",
    "llama_plan",
    "waiting",
    "checkpoints",
    "memory",
    "many_tensors",
]


def main(words=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="only check that they run; the figures mean nothing")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section named {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    if arguments.tiny:
        os.environ[sizes.TINY_VARIABLE] = "1"
    for section in arguments.sections or SECTIONS:
        print(f"\n== {section}", flush=True)
        importlib.import_module(f"benchmarks.{section}").main()
    if targets.missed and not sizes.is_tiny():
        sys.exit("\n  ".join(["\nMissed targets:", *targets.missed]))


if __name__ == "__main__":
    main()
