"""The simulated machine.

A `graph.Graph` is what front ends build and edit: it has in-place ops, views and subgraphs. `lowering` turns it into
a `program.Program`, which is pure dataflow and plain data. `engine` runs a Program for many replicas at once.

Values are computed exactly as the ops define them. Tile layout, cycle counts and the IPU's random streams are not
modelled.
"""
