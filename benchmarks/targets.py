"""Printing a figure beside its target, and remembering the misses."""

missed = []


def report(label, value, *, at_least=None, at_most=None, unit="x"):
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    if not met:
        missed.append(label.strip())
    bounds = {"at least": at_least, "at most": at_most}
    target = ", ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
    print(f"  {label:<64}{value:8.2f} {unit:<3}({target}) {'met' if met else 'MISSED'}", flush=True)
