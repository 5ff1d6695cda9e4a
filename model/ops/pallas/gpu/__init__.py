"""Kernels in Mosaic GPU, for the tensor cores and asynchronous copies of NVIDIA's Hopper GPUs."""

from jitney.model.ops.pallas.gpu.attention import attend
from jitney.model.ops.pallas.gpu.matmul import multiply, tile_height
from jitney.model.ops.pallas.gpu.reductions import delta_rule, row_sums

__all__ = ["attend", "delta_rule", "multiply", "row_sums", "tile_height"]
