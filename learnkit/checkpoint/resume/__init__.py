"""What `Checkpoint` needs to resume a fit: its whole state, its files, and the checks that the script is the same."""
