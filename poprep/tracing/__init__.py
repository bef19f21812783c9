"""Traces of runs: every op's result on every replica, the first difference between two, and likely mistakes in one.

`outline` lists the values of a Program that are worth a look, and `probes` adds an op after each, which fills a
`Record`. The engine runs that Program like any other, so blocks, threads and ranks need no special case.
"""
