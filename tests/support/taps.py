"""What hooks in transformers see in the tiny models, as experiments/tap_references.py keeps it."""

import json

import numpy as np

from support.data import TINY

REFERENCES = TINY.parent / "taps.npz"
POSITIONS = 24  # more than the tiny models' windows


def sampled(value):
    return value.ravel()[np.random.default_rng(0).integers(value.size, size=32)]


def references(name):
    """Each tap's shape and sample."""
    stored = np.load(REFERENCES)
    shapes = json.loads(stored[f"{name} shapes"].item())
    return {tap: (tuple(shape), sample) for (tap, shape), sample in zip(shapes.items(), stored[name], strict=True)}
