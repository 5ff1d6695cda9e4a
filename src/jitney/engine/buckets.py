"""Shapes are rounded up, so that few programs serve every size."""


def bucket(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())
