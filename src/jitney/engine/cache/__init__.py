"""Pages, prefix reuse and checkpoints."""
