"""The parts of `learn.save`, `learn.load` and `Checkpoint`."""
