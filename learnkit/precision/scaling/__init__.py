"""The loss scale, and the backward pass that uses it."""
