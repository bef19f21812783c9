"""Printing a figure beside its target."""


def report(label, value, *, at_least=None, at_most=None, unit="x"):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"  {label:<64}{value:8.2f} {unit:<3}({target}) {'met' if met else 'MISSED'}", flush=True)
