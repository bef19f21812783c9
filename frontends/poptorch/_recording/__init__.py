"""Running a model's `forward` once, without data, and recording its ATen ops as a Graph.

`model` drives a recording. `functions` sees calls of torch's Python functions, `dispatch` sees the ATen ops beneath
them, `memory` knows which Graph value each tensor holds, and `recorder` adds the ops to the Graph.
`environment` covers what neither mode sees. For training, `loss` chooses the loss and `gradients` records the
program's own backward functions and hooks.
"""
