"""What is done with one batch."""
