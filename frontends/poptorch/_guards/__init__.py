"""Knowing whether a recording still stands for what `forward` would do.

`values` turns anything into a fingerprint that can be compared later. `reads` notes which Python values a recording
reads and writes, and `modes` decides which training flags an executor runs with.
"""
