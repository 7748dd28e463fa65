"""Training in half precision: in a fit, and in a hand-written loop."""
