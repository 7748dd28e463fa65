"""Saving and loading: the file format, atomic writes, weights and optimizer state. `resume/` builds on these."""
