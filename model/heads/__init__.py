"""Draft heads: one layer that predicts further tokens from a model's hidden states."""
