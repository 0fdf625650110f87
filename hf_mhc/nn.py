"""The building block, for people who design an architecture, and for blocks that `retrofit` cannot follow.

streams = expand(x, 4)                      # [..., C] to [..., 4, C]
streams = HyperConnection(C, branch)(streams)   # in place of x + branch(x)
x = reduce(streams)
"""
