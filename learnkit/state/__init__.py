"""Capture and restore the state of models, optimizers, callbacks and RNGs."""
