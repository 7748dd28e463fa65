"""How the model and the loss are called, and how their outputs are read."""
