"""The few loops that NumPy cannot make fast, built with LLVM when a program first needs them.

They run without the GIL. Each spells out its order of operations, so the width of the CPU's vectors changes no bit.
"""
