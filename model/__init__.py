"""Weights in, logits out: checkpoints, packed weights, operations, layers, architectures, state and tokenizers."""

import time

IMPORTED_NS = time.time_ns()  # source files that are newer than this may not be the code that is running
