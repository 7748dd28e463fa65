"""Where batches come from: arrays, datasets, torch loaders and worker processes."""
