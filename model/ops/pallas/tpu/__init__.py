"""Kernels in Mosaic TPU. Every tile has a fixed size, and Pallas pipelines the copies."""

from jitney.model.ops.pallas.tpu.attention import attend
from jitney.model.ops.pallas.tpu.matmul import multiply, tile_height
from jitney.model.ops.pallas.tpu.reductions import delta_rule, row_sums

__all__ = ["attend", "delta_rule", "multiply", "row_sums", "tile_height"]
