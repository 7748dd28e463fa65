"""Replay the forward and backward passes of modules as CUDA graphs."""
