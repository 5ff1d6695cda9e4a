"""MTP and EAGLE-3 heads: their logits against NumPy, and what a session does with them."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import struct
from scipy.special import log_softmax

import jitney
from jitney import JitneyError, Session
from jitney.convert import convert
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.heads.eagle3 import read_eagle3
from jitney.model.heads.mtp import read_mtp
from jitney.spec import Draft, Drafter
from jitney.spec.head_drafter import HeadDrafter
from support import heads
from support.backends import needs_native
from support.cli import jitney as run
from support.data import TINY
from support.sessions import ids, session_of, tiny

pytestmark = needs_native
EAGER = "throughput_gate=0,min_yield=0,adaptive=0,max_draft=3"
SAMPLED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 3, "ignore_eos": True, "logprobs": True}
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
ROUNDS = []


class Recorded(HeadDrafter):
    def propose(self, request, state):
        draft, state = super().propose(request, state)
        jax.debug.callback(lambda *found: ROUNDS.append(jax.tree.map(np.array, found)), request.lengths, draft)
        return draft, state


def check_drafts(model, head, reference):
    """Every round of three turns: a fresh one, and two that go on from the end of its first page in different ways."""
    fuse, step = reference
    session = Session(model, precision="exact", draft=Recorded(head.design, head.weights, head.ids), spec=EAGER)
    first, checked = ids(17), 0
    for prompt, tokens in [(first, 1), (first[:16] + ids(3, 1), 6), ([*first, 9], 6), ([5], 6)]:
        ROUNDS.clear()
        with session.batch(2) as batch:
            job = batch.submit(prompt, max_tokens=tokens, **SAMPLED)
            while batch:
                batch.step()
        text = prompt + job.turn.tokens
        hidden = Session(model, precision="exact").forward(text, capture=list(head.design.taps)).activations
        true = fuse([np.asarray(hidden[tap], np.float64) for tap in head.design.taps])
        for (length, _), draft in ROUNDS:
            features, following = true[: length - 1], text[1:length]
            for depth in range(draft.counts[0]):
                logits, deeper = step(features, following)
                np.testing.assert_allclose(draft.logprobs[0, depth], log_softmax(logits[-1]), rtol=0, atol=1e-4)
                features, following = np.vstack([features, deeper[-1]]), [*following, draft.tokens[0, depth]]
                checked += depth == 2
    assert checked >= 3


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("authors", {}),
        ("gguf", {}),
        exhaustive("gguf", {"norm_before_fc": True}),
        exhaustive("speculators", {"norm_before_residual": True, "norm_before_fc": True, "own_embedding": True}),
        exhaustive("speculators", {"fc_norm": True, "norm_output": True, "window": 5}),
    ],
)
def test_eagle3_drafts_as_numpy_does(tmp_path, layout, options):
    weights = heads.eagle_weights(**options)
    head = read_eagle3(heads.write_eagle(tmp_path, layout, weights, **options), tiny().config)
    check_drafts(tiny(), head, heads.eagle_reference(weights, **options))


@pytest.mark.parametrize("layout", ["folder", exhaustive("gguf")])
def test_the_next_token_head_drafts_as_numpy_does(tmp_path, layout):
    model = jitney.load(heads.write_mtp(tmp_path, layout))
    check_drafts(model, read_mtp(model.path, model.config), heads.mtp_reference())


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["eagle3", "mtp", "eagle3 after copying"])
def test_a_head_changes_no_bit_in_a_batch_or_after_reuse(tmp_path, kind):
    model, draft = jitney.load(heads.write_mtp(tmp_path, "folder")), "mtp"
    if kind != "mtp":
        model, draft = tiny(), heads.write_eagle(tmp_path / "head", "authors", heads.eagle_weights())
    spec = EAGER + ",copy_match=2" * ("copying" in kind)
    plain, session = Session(model), Session(model, draft=draft, verify="coupled", spec=spec)
    turns = [(ids(40), SAMPLED), (ids(7, 1), SAMPLED | {"temperature": 0}), (ids(40) + ids(9, 2), SAMPLED)]
    expected = [plain.generate(prompt, max_tokens=40, **settings) for prompt, settings in turns]
    with session.batch(4) as batch:
        for _ in range(2):
            jobs = [batch.submit(prompt, max_tokens=40, **settings) for prompt, settings in turns]
            while batch:
                batch.step()
            for job, turn in zip(jobs, expected, strict=True):
                assert (job.turn.tokens, job.turn.token_logprobs) == (turn.tokens, turn.token_logprobs)
    assert jobs[0].turn.reused and sum(job.turn.speculation.accepted for job in jobs)
    np.testing.assert_array_equal(session.score(ids(90)).token_logprobs, plain.score(ids(90)).token_logprobs)


class Lens(Drafter):
    """Proposes the token after the last: it knows it only if it is shown the right hidden state."""

    hidden: jax.Array
    text: jax.Array
    tap: str = struct.field(pytree_node=False)
    taps = property(lambda self: (self.tap,))

    def propose(self, request, state):
        right = (request.hidden[self.tap] == self.hidden[request.lengths - 2]).all((1, 2))
        return Draft(self.text[request.lengths[:, None] + np.arange(request.width)], right.astype(int)), state


def test_a_drafter_of_ones_own_reads_any_tap():
    prompt, tap = ids(20), "blocks.1.attn.hook_z"
    text = prompt + session_of().generate(prompt, max_tokens=24, temperature=0, ignore_eos=True).tokens
    lens = Lens(session_of().forward(text, capture=tap).activations[tap], np.array(text), tap)
    turn = session_of(draft=lens, spec=EAGER).generate(prompt, max_tokens=16, temperature=0, ignore_eos=True)
    assert turn.tokens == text[20:36] and (turn.speculation.rounds, turn.speculation.accepted) == (8, 8)
    with pytest.raises(JitneyError, match=r"no tap 'blocks\.7\.attn\.hook_z'"):
        session_of(draft=replace(lens, tap="blocks.7.attn.hook_z"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_hidden_size": 128}, "a model whose width is 128, but this one's is 64"),
        ({"vocab_size": 1000}, "a model whose vocabulary is 1,000, but this one's is 384"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}}, "whole numbers from 0 to 2"),
        ({"eagle_config": {}}, "this model has only 2"),
        ({"draft_vocab_size": 7}, "has 100 ids"),
        ({"fc_norm": True}, "lacks the tensor fc_norm_0"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm is False, which is not supported"),
        ({"num_hidden_layers": 2}, "with 2 layers"),
        ({"speculators_model_type": "dflash"}, "'dflash', which is not supported"),
        ({"ids": heads.IDS + 300}, "d2t must give distinct ids"),
    ],
)
def test_a_head_for_another_target_is_refused(tmp_path, settings, message):
    with pytest.raises(JitneyError, match=message):
        session_of(draft=heads.write_eagle(tmp_path, "authors", heads.eagle_weights(), **settings))


@pytest.mark.parametrize(
    ("settings", "entered"),
    [
        ({}, [2, 12, 21]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": []}}, [2, 12, 21]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}}, [2, 12, 22]),  # SpecForge's, for gpt-oss
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 12, 21]}}, [2, 12, 21]),
        ({"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}, [1, 11, 21]),
        ({"target_layer_ids": [3, 9, 15]}, [4, 10, 16]),
    ],
)
def test_each_way_to_list_the_layers(tmp_path, settings, entered):
    path = heads.write_eagle(tmp_path, "authors", heads.eagle_weights(), **{"eagle_config": None} | settings)
    target = replace(tiny().config, layer_specs=tiny().config.layer_specs[:1] * 24)
    assert read_eagle3(path, target).design.taps == tuple(f"blocks.{layer}.hook_resid_pre" for layer in entered)


def test_a_head_may_have_its_targets_model_type_and_a_wrappers_names(tmp_path):
    weights = heads.eagle_weights()
    plain = read_eagle3(heads.write_eagle(tmp_path / "plain", "authors", weights), tiny().config)
    wrapped = {"model." * ("lm_head" not in name) + name: array for name, array in weights.items()}
    other = read_eagle3(heads.write_eagle(tmp_path / "other", "authors", wrapped, model_type="qwen3"), tiny().config)
    assert other.design == plain.design
    assert plain.design.taps[1:] == ("blocks.1.hook_resid_pre", "blocks.1.hook_resid_post")
    jax.tree.map(np.testing.assert_array_equal, other.weights, plain.weights)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_next_token_head_is_converted_and_saved_as_llama_cpp_has_it(tmp_path, caplog, name):
    folder, file = heads.write_mtp(tmp_path / "hf", "folder", name), heads.write_mtp(tmp_path, "gguf", name)
    converted = convert(folder, tmp_path / "converted.gguf", "f32")
    jitney.load(file).save(tmp_path / "saved.gguf")
    theirs = {key: tensor for key, tensor in open_gguf(file).tensors.items() if key.startswith("blk.4.")}
    for path in (converted.path, tmp_path / "saved.gguf"):
        ours = open_gguf(path)
        assert (ours.metadata[f"{name}.block_count"], ours.metadata[f"{name}.nextn_predict_layers"]) == (5, 1)
        assert {key for key in ours.tensors if key.startswith("blk.4.")} == theirs.keys()
        for key, tensor in theirs.items():
            np.testing.assert_array_equal(ours.tensors[key].dense(), tensor.dense(), key, strict=True)
    assert not converted.notices and not caplog.text
    jitney.load(file).save(tmp_path / "saved")
    assert "does not get the next-token head" in caplog.text


def test_a_head_under_ollamas_names_is_not_lost_in_silence(tmp_path, caplog):
    plain, path = open_gguf(TINY / "qwen35" / "model.gguf"), tmp_path / "ollama.gguf"
    head = replace(plain.tensors["output_norm.weight"], name="mtp.norm.weight")
    write_gguf(path, plain.metadata, [*plain.tensors.values(), head])
    model = jitney.load(path)
    with pytest.raises(JitneyError, match="under Ollama's names"):
        Session(model, draft="mtp")
    model.save(tmp_path / "saved.gguf")
    assert "the next-token head is left out" in caplog.text


def test_a_missing_or_misplaced_head_is_named(tmp_path):
    with pytest.raises(JitneyError, match="there is no file or folder /"):
        session_of(draft=tmp_path / "absent")
    pickled = heads.write_eagle(tmp_path / "pickled", "authors", heads.eagle_weights())
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(JitneyError, match="has weights only as pickles"):
        session_of(draft=pickled)
    with pytest.raises(JitneyError, match="this model is llama"):
        session_of(draft="mtp")
    for form in ("hf", "model.gguf"):
        with pytest.raises(JitneyError, match="has no next-token head"):
            Session(jitney.load(TINY / "qwen35" / form), draft="mtp")
    for layout in ("authors", "gguf"):
        with pytest.raises(JitneyError, match="holds a draft head, not a model"):
            jitney.load(heads.write_eagle(tmp_path, layout, heads.eagle_weights()))
    assert "holds a draft head, not a model" in run("inspect", tmp_path).err


@pytest.mark.exhaustive
def test_the_command_line_takes_a_head(tmp_path):
    head = heads.write_eagle(tmp_path, "speculators", heads.eagle_weights())
    command = ["generate", TINY / "llama" / "model.gguf", "--prompt", "Hello there", "--max-tokens", 12, "--json"]
    plain, drafted = (run(*command, "--temperature", 0, *flags).json for flags in ([], ["--draft", head]))
    assert drafted["text"] == plain["text"] and drafted["speculation"]["drafted"]
