"""Draft heads with random weights, in each published layout, and their forward in NumPy."""

import json
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from support.data import TINY, tiny_folder

WIDTH, HEADS, KV_HEADS, SIZE, INNER, OUTPUTS, VOCABULARY = 64, 4, 2, 16, 96, 100, 384
LAYERS = [0, 1, 2]  # before, between and after the tiny llama's two
LAYER = {
    **{"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1},
    **{"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "vocab_size": VOCABULARY},
    **{"rms_norm_eps": 1e-5, "rope_theta": 500.0, "max_position_embeddings": 256},
}
IDS = np.sort(np.random.default_rng(0).choice(VOCABULARY, OUTPUTS, replace=False))
_GGUF_NAMES = {
    **{"midlayer.input_layernorm": "blk.0.attn_norm", "midlayer.hidden_norm": "blk.0.attn_norm_2", "fc": "fc"},
    **{"midlayer.post_attention_layernorm": "blk.0.ffn_norm", "norm": "output_norm", "lm_head": "output"},
    **{f"midlayer.self_attn.{p[0]}_proj": f"blk.0.attn_{p}" for p in ("q", "k", "v", "output")},
    **{f"midlayer.mlp.{p}_proj": f"blk.0.ffn_{p}" for p in ("gate", "up", "down")},
    "input_norm": "enc.output_norm",
}


def random_weights(shapes, centre=1):
    random = np.random.default_rng(1)
    made = {name: random.normal(centre * (len(shape) == 1), 0.1, shape) for name, shape in shapes.items()}
    return {f"{name}.weight": array.astype(np.float32) for name, array in made.items()}


def eagle_weights(norm_before_fc=False, fc_norm=False, own_embedding=False, **_):
    norms = ["norm", *(f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"))]
    shapes = dict.fromkeys(norms + [f"fc_norm.{n}" for n in range(3 * fc_norm)], (WIDTH,))
    shapes |= {"fc": (WIDTH, 3 * WIDTH), "lm_head": (OUTPUTS, WIDTH), "midlayer.self_attn.o_proj": (WIDTH, WIDTH)}
    shapes |= {f"midlayer.self_attn.{p}_proj": (SIZE * (HEADS if p == "q" else KV_HEADS), 2 * WIDTH) for p in "qkv"}
    shapes |= {f"midlayer.mlp.{p}_proj": (INNER, WIDTH) for p in ("gate", "up")}
    shapes |= {"midlayer.mlp.down_proj": (WIDTH, INNER)}
    shapes |= {"input_norm": (3 * WIDTH,)} if norm_before_fc else {}
    return random_weights(shapes | ({"embed_tokens": (VOCABULARY, WIDTH)} if own_embedding else {}))


def write_eagle(folder, layout, weights, ids=IDS, window=0, **settings):
    """`layout` is "authors", "speculators" or "gguf"."""
    folder.mkdir(exist_ok=True)
    if layout == "gguf":
        return _write_eagle_gguf(folder / "head.gguf", weights, settings)
    config = {"draft_vocab_size": len(ids), "eagle_config": {"eagle_aux_hidden_state_layer_ids": LAYERS}} | LAYER
    if layout == "speculators":
        layer = LAYER | ({"sliding_window": window, "layer_types": ["sliding_attention"]} if window else {})
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": len(ids)}
        config |= {"eagle_aux_hidden_state_layer_ids": LAYERS}
        weights = {name.replace("midlayer.", "layers.0."): array for name, array in weights.items()}
    maps = {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(VOCABULARY), ids)}
    save_file(weights | maps, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def _write_eagle_gguf(path, weights, settings):
    values = {"block_count": 1, "context_length": 256, "embedding_length": WIDTH, "feed_forward_length": INNER}
    values |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "rope.freq_base": 500.0}
    values |= {"attention.layer_norm_rms_epsilon": 1e-5, "target_layers": LAYERS, "target_hidden_size": WIDTH}
    tensors = {"d2t": IDS}
    for name, array in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # as llama's converter permutes them
            array = array.reshape(-1, 2, SIZE // 2, 2 * WIDTH).swapaxes(1, 2).reshape(array.shape)
        tensors[_GGUF_NAMES[name.removesuffix(".weight")] + ".weight"] = array
    writer = gguf.GGUFWriter(path, "eagle3")
    for key, value in (values | settings).items():
        writer.add_key_value(f"eagle3.{key}", value, gguf.GGUFValueType.get_type(value))
    return _written(writer, tensors, path)


def _written(writer, tensors, path):
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mtp_weights(model_name="qwen35"):
    """Its layer is the tiny Qwen3.5's last, so that llama.cpp's converter has shown its form in GGUF."""
    model = load_file(tiny_folder(model_name) / "hf" / "model.safetensors")
    own = {"fc": (WIDTH, 2 * WIDTH)} | dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (WIDTH,))
    layer = {"layers.0." + name.partition("layers.3.")[2]: x for name, x in model.items() if "layers.3." in name}
    return random_weights(own, centre=0) | layer


def write_mtp(folder, layout, model_name="qwen35"):
    """A tiny Qwen3.5 with a head, as a "folder" or as "gguf"."""
    head, tiny = mtp_weights(model_name), tiny_folder(model_name)
    if layout == "folder":
        shutil.copytree(tiny / "hf", folder, dirs_exist_ok=True)
        model = load_file(folder / "model.safetensors")
        save_file(model | {f"mtp.{name}": array for name, array in head.items()}, folder / "model.safetensors")
        return folder
    reader, writer = gguf.GGUFReader(tiny / "model.gguf"), gguf.GGUFWriter(folder / "model.gguf", model_name)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = field.contents()
            value = value + 1 if key.endswith("block_count") else value
            value = [*value, False] if key.endswith("recurrent_layers") else value
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    writer.add_uint32(f"{model_name}.nextn_predict_layers", 1)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    tensors |= {name.replace("blk.3.", "blk.4."): array for name, array in tensors.items()}
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    tensors |= {f"blk.4.nextn.{name}.weight": 1 + head[f"{theirs}.weight"] for name, theirs in norms.items()}
    return _written(writer, tensors | {"blk.4.nextn.eh_proj.weight": head["fc.weight"]}, folder / "model.gguf")


def _norm(x, scale, epsilon):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * scale


def _attend(q, k, v, base, rotated, window=0):
    """`[T, heads, size]` each."""

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] * base ** -(np.arange(0, rotated, 2) / rotated)
        a, b, rest = np.split(x, [rotated // 2, rotated], -1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)

    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (rotate(k), v))
    scores = np.einsum("thc,shc->hts", rotate(q), k) / np.sqrt(q.shape[-1])
    masses = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
    masses = np.triu(masses, 1 - window) if window else masses
    return np.einsum("hts,shc->thc", masses / masses.sum(-1, keepdims=True), v).reshape(len(q), -1)


def _mlp(x, w, layer):
    gate, up = (x @ w[f"{layer}.mlp.{part}_proj"].T for part in ("gate", "up"))
    return (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T


def _wide(weights):
    return {name.removesuffix(".weight"): array.astype(np.float64) for name, array in weights.items()}


def _target(name):
    model = _wide(load_file(TINY / name / "hf" / "model.safetensors"))
    embedding = next(array for key, array in model.items() if key.endswith("embed_tokens"))
    return embedding, model.get("lm_head", embedding)


def eagle_reference(weights, norm_before_residual=False, norm_output=False, window=0, **_):
    """Functions from the taps to features, and from features and the tokens after them to logits and new features."""
    w = _wide(weights)
    embedding = w.get("embed_tokens", _target("llama")[0])

    def norm(x, name):
        return _norm(x, w[name], 1e-5) if name in w else x

    def fuse(taps):
        return norm(np.concatenate([norm(x, f"fc_norm.{n}") for n, x in enumerate(taps)], -1), "input_norm") @ w["fc"].T

    def step(features, tokens):
        normed = norm(features, "midlayer.hidden_norm")
        x = np.concatenate([norm(embedding[tokens], "midlayer.input_layernorm"), normed], -1)
        q, k, v = ((x @ w[f"midlayer.self_attn.{p}_proj"].T).reshape(len(x), -1, SIZE) for p in "qkv")
        z = _attend(q, k, v, 500, SIZE, window)
        h = (normed if norm_before_residual else features) + z @ w["midlayer.self_attn.o_proj"].T
        y = h + _mlp(norm(h, "midlayer.post_attention_layernorm"), w, "midlayer")
        logits = np.full((len(x), VOCABULARY), -np.inf)
        logits[:, IDS] = norm(y, "norm") @ w["lm_head"].T
        return logits, norm(y, "norm") if norm_output else y

    return fuse, step


def mtp_reference():
    w, (embedding, output) = _wide(mtp_weights()), _target("qwen35")
    config = json.loads((TINY / "qwen35" / "hf" / "config.json").read_text())
    size, rope, attention = config["head_dim"], config["rope_parameters"], "layers.0.self_attn"

    def norm(x, name):
        return _norm(x, 1 + w[name], config["rms_norm_eps"])

    def step(features, tokens):
        both = norm(embedding[tokens], "pre_fc_norm_embedding"), norm(features, "pre_fc_norm_hidden")
        x = np.concatenate(both, -1) @ w["fc"].T
        q, k, v = (norm(x, "layers.0.input_layernorm") @ w[f"{attention}.{p}_proj"].T for p in "qkv")
        q, gate = np.split(q.reshape(len(x), -1, 2 * size), 2, -1)
        q, k = norm(q, f"{attention}.q_norm"), norm(k.reshape(len(x), -1, size), f"{attention}.k_norm")
        z = _attend(q, k, v.reshape(k.shape), rope["rope_theta"], int(size * rope["partial_rotary_factor"]))
        h = x + z / (1 + np.exp(-gate.reshape(z.shape))) @ w[f"{attention}.o_proj"].T
        y = norm(h + _mlp(norm(h, "layers.0.post_attention_layernorm"), w, "layers.0"), "norm")
        return y @ output.T, y

    return lambda taps: taps[0], step
