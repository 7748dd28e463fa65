"""Several processes that train one model, as torchrun starts them. One process alone runs none of this."""
