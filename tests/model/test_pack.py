import jax
import ml_dtypes
import numpy as np
import pytest

from jitney.model.errors import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.weights import pack as packing
from jitney.model.weights.layouts import LAYOUTS
from jitney.model.weights.pack import expanded_types, pack, pack_array
from support.gguf_files import write
from support.tensors import random_tensor, tensor_of


def read_panel(layout, codes, scales, subscales, columns):
    """The values `[16, K]` of one panel, a column at a time, as the docstring of `layouts` describes them."""
    codes = codes.reshape(-1, 16)
    values = np.zeros((16, columns), np.float32)
    for column in range(columns):
        if layout.name == "F32":
            values[:, column] = codes[column]
        elif layout.name == "F16":
            values[:, column] = codes[column].view(np.float16)
        elif layout.name == "BF16":
            values[:, column] = (codes[column // 2] >> 16 * (column % 2)).astype(np.uint16).view(ml_dtypes.bfloat16)
        elif layout.name == "FP8":
            values[:, column] = codes[column].view(ml_dtypes.float8_e4m3fn) * scales.reshape(-1, 16)[column // 32]
        else:
            step = read_scale(layout, scales.reshape(columns // layout.span, -1, 16)[column // layout.span])
            if layout.span == 256:
                step = step * subscales.reshape(-1, layout.terms, 16)[column // layout.group]
            code = read_code(layout, codes.reshape(-1, layout.bits, 16)[column // 32], column % 32)
            values[:, column] = (code - layout.zero) * step[0] + (step[1] if layout.minimum else 0)
    return values


def read_scale(layout, stored):
    if layout.scale == "exponent":
        return np.ldexp(np.float32(1), stored.astype(int) - 128)
    if layout.scale == "zeroed":
        scale = (stored[0] - stored[0] % 256).view(np.float32)
        return scale, -(stored[0] % 256).astype(np.float32) * scale
    return stored.view(np.float16).astype(np.float32)


def read_code(layout, words, column):
    quad, byte = divmod(column, 4)
    code, below = 0, 0
    for bits in layout.planes:
        word = words[below + quad * bits // 8]
        code += (word >> (8 * byte + quad * bits % 8)) % 2**bits << below
        below += bits
    return (np.array(layout.codebook)[code] if layout.codebook else code).astype(np.float32)


def read_layer(packed, layer):
    part, slot = packed.places[layer]
    panels = packed.parts[part]
    *experts, rows, columns = packed.shape
    values = np.zeros((*experts, panels.codes.shape[-2], 16, columns), np.float32)
    for index in np.ndindex(values.shape[:-2]):
        fields = [None if f is None else f[slot][index] for f in (panels.codes, panels.scales, panels.subscales)]
        values[index] = read_panel(panels.layout, *fields, columns)
    values = values.reshape(*experts, -1, columns)
    assert not values[..., rows:, :].any()
    return values[..., :rows, :]


def assert_holds(packed, tensors):
    for layer, tensor in enumerate(tensors):
        np.testing.assert_array_equal(read_layer(packed, layer), tensor.dense())


def names(packed):
    return [part.layout.name for part in packed.parts]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("piece_bytes", [1, 1 << 19])
def test_a_layout_holds_exactly_the_values_of_its_type(name, piece_bytes, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", piece_bytes)
    layout = LAYOUTS[name]
    tensor = random_tensor(name, (2, 21, 2 * layout.span if layout.planes else 37), seed=1)
    packed = pack([tensor])
    assert names(packed) == [name]
    assert_holds(packed, [tensor])


def test_layers_of_different_types_share_a_part_for_each():
    tensors = [
        random_tensor(name, (17, 256), seed) for seed, name in enumerate(["Q6_K", "Q4_K", "Q4_K", "F16", "Q6_K"])
    ]
    packed = pack(tensors)
    assert names(packed) == ["Q6_K", "Q4_K", "F16"]
    assert packed.places == ((0, 0), (1, 0), (1, 1), (2, 0), (0, 1))
    assert_holds(packed, tensors)


@pytest.mark.parametrize(("name", "dtype"), [("F16", np.float16), ("F32", np.float32)])
def test_floats_become_bfloat16_only_if_every_value_survives(name, dtype, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 1)
    exact = random_tensor("BF16", (40, 7)).dense().astype(dtype)
    exact[0, :3] = 2.0**-24, -255 * 2.0**-24, np.inf  # two of float16's subnormals
    inexact = exact.copy()
    inexact[-1, -1] = 257 * 2.0**-24
    tensors = [tensor_of(exact, name), tensor_of(inexact, name)]
    assert names(pack(tensors[:1])) == ["BF16"]
    assert names(pack(tensors[1:])) == [name]
    packed = pack(tensors)
    assert names(packed) == ["BF16", name]
    assert_holds(packed, tensors)


def test_every_float16_that_bfloat16_has_is_narrowed_and_no_other():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[~np.isnan(values)]
    held = values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32) == values
    tensor = tensor_of(values[held].reshape(-1, 2), "F16")
    packed = pack([tensor])
    assert names(packed) == ["BF16"]
    np.testing.assert_array_equal(read_layer(packed, 0).view(np.uint32), tensor.dense().view(np.uint32))
    assert names(pack([tensor_of(value.reshape(1, 1), "F16") for value in values[~held][::101]])) == ["F16"]


def test_a_type_without_a_layout_is_expanded_and_reported():
    tensors = [random_tensor(name, (18, 256), 3) for name in ("IQ2_XS", "Q8_0", "TQ2_0", "IQ2_XS")]
    packed = pack(tensors)
    assert names(packed) == ["F32", "Q8_0"]
    assert_holds(packed, tensors)
    assert expanded_types(tensors) == {"IQ2_XS": 2 * 18 * 256 * 4, "TQ2_0": 18 * 256 * 4}


def test_tensors_in_a_file_are_packed_piece_by_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 1)
    tensors = {name: random_tensor(name, (2, 35, 32)) for name in ("Q5_0", "F16")}
    assert_holds(pack(list(open_gguf(write(tmp_path / "m.gguf", tensors)).tensors.values())), tensors.values())


def test_a_transposed_view_is_packed_by_its_values():
    values = random_tensor("BF16", (6, 32)).read().T
    np.testing.assert_array_equal(read_layer(pack([tensor_of(values, "BF16")]), 0), values.astype(np.float32))


@pytest.mark.parametrize("shape", [(3, 5, 9), (2, 3, 17, 4)])
def test_arrays_are_always_packed_as_float32(shape):
    values = np.arange(np.prod(shape)).reshape(shape) % 64.0
    packed = pack_array(values)
    assert names(packed) == ["F32"]
    np.testing.assert_array_equal([read_layer(packed, layer) for layer in range(len(values))], values)


def test_the_cpu_device_shares_the_packed_memory():
    leaves = jax.tree.leaves(pack([random_tensor(name, (48, 256)) for name in ("Q4_K", "Q8_0", "F32")]))
    assert [jax.device_put(leaf).unsafe_buffer_pointer() for leaf in leaves] == [leaf.ctypes.data for leaf in leaves]


def test_layers_of_different_shapes_are_refused():
    with pytest.raises(JitneyError, match=r"\(16, 64\)"):
        pack([random_tensor("Q8_0", (16, 32)), random_tensor("Q8_0", (16, 64))])
