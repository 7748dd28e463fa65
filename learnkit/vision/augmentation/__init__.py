"""What `augment=` does, and `aug_transforms`."""
