import numpy as np
import pytest


@pytest.fixture(autouse=True)
def one_product_for_every_row(monkeypatch):
    """Mosaic GPU's interpreter multiplies with `np.matmul`, whose float32 sums depend on a row's place in the tile."""
    matmul = np.matmul

    def in_float64(a, b, dtype=None):
        return matmul(a, b) if dtype is None else matmul(a, b, dtype=np.float64).astype(dtype)

    monkeypatch.setattr(np, "matmul", in_float64)
