"""The `pallas` back end. These files cut an operation into tiles, and `gpu` and `tpu` hold the kernels."""
