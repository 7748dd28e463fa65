"""Replay the forward and backward passes of modules as CUDA graphs.

A call of the Learner has one `Graphs`. During a forward pass it routes the calls of each large module to a `Subtree`,
which takes each signature of arguments through these stages:

    the module's first call     eager; the subtree comes into use, and those inside it go out
    two watched calls           eager; a `Usage` notes what they do, and a `FrozenState` what they depend on
    the next call               a `Graph` is captured, in the module's `Pool`
    that call and later ones    `replayed`

What can never be replayed raises `NotReplayable`: the subtree is then refused, and those inside it get their turn. A
change of the frozen state, or a backward pass that surprises a graph, is a setback: the subtree starts again.
"""
