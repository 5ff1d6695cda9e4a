"""What one run keeps on disk so that the next starts sooner."""
