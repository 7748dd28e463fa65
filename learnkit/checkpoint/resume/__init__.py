"""The state of a fit in progress, and how a checkpoint recognizes its own run."""
