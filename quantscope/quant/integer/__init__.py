"""What a target computes on integer codes, with no compiler involved.

`describe` turns a layer's plan into terms. `reference` evaluates them in numpy, and the TVM engine compiles them.
"""
