"""Low-rank adapters (LoRA; Hu et al. 2021): making, reading and saving them."""
