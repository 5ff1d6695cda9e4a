"""Shapes are rounded up, so that few programs serve every size."""

CPU_CHUNK, ACCELERATOR_CHUNK = 128, 512  # the tokens in a forward of prefill


def bucket(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())
