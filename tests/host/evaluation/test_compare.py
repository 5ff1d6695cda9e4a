import json
import shutil

import jax
import numpy as np
import pytest
from scipy import special

import jitney
from jitney.evaluation.compare import divergences
from support.cli import jitney as command
from support.data import TINY
from support.evaluation import CONTEXT, CORPUS, LLAMA, references, session, with_bos
from support.text import SPM_FOLDER


def edited(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_figures_match_transformers():
    expected = references()["comparison"]
    base, other = jitney.compare(session(), [session("qwen2")], CORPUS).models
    assert {name: getattr(other, name) for name in expected} == pytest.approx(expected, rel=1e-4)
    assert base.perplexity == pytest.approx(references()["protocols"]["plain"]["disjoint"]["perplexity"], rel=1e-5)
    assert (base.kl_max, base.same_top, base.log_ratio_interval) == (0, 1, (0, 0))
    assert other.log_ratio == pytest.approx(np.log(other.perplexity / base.perplexity))
    assert other.log_ratio_interval[0] < other.log_ratio < other.log_ratio_interval[1]
    assert (base.name, other.name) == (str(LLAMA), str(TINY / "qwen2" / "hf"))


def test_a_slightly_different_model_agrees_on_most_tokens():
    model = jitney.load(LLAMA, dtype="float32")
    base, rounded = (jitney.Session(model, context=CONTEXT) for _ in range(2))
    rounded.set_weights(jax.tree.map(lambda weight: np.round(weight * 128) / 128, model.weights))
    ids = model.tokenizer.encode(CORPUS.read_text("utf-8"))[:CONTEXT]
    expected = np.mean(base.score(ids).best == rounded.score(ids).best)
    found = jitney.compare(base, [rounded], CORPUS, windows=1)
    assert 0.5 < found.models[1].same_top == expected < 1
    assert len({record["model"]["weights_in_memory"] for record in found.receipt["models"]}) == 2


def test_a_divergence_below_float32s_rounding():
    random = np.random.default_rng(0)
    base = random.normal(0, 3, 50_000).astype(np.float32)
    other = base + random.normal(0, 1e-4, base.shape).astype(np.float32)
    expected = special.rel_entr(*(special.softmax(logits.astype(float)) for logits in (base, other))).sum()
    assert divergences(base, [other]) == pytest.approx([expected], rel=1e-4, abs=0)


def test_other_tokenizers_are_refused(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "m", copy_function=shutil.copyfile)
    edited(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    for other in (jitney.load(LLAMA, tokenizer=SPM_FOLDER), jitney.load(folder)):
        with pytest.raises(jitney.JitneyError, match=r"different tokenizers.*bits per byte"):
            jitney.compare(session(), [other], CORPUS)


@pytest.mark.parametrize("protocol", ["documents", "disjoint"])
def test_all_models_start_from_the_bases_first_token(tmp_path, protocol):
    """Qwen's folders name no BOS, so documents start from EOS, where its GGUF files name one."""
    folder = with_bos(tmp_path)
    if protocol == "documents":
        shutil.copyfile(LLAMA / "tokenizer.json", folder / "tokenizer.json")
        edited(folder / "tokenizer_config.json", bos_token="<|im_start|>")
    other, options = jitney.Session(jitney.load(folder), context=CONTEXT), {"protocol": protocol, "windows": 2}
    found, alone = jitney.compare(other, [session()], CORPUS, **options), jitney.perplexity(other, CORPUS, **options)
    assert found.prefix_token == alone.prefix_token == (1 if protocol == "documents" else 0)
    assert [model.nll for model in found.models] == pytest.approx([alone.nll] * 2, rel=1e-6)
    assert "as the base does" in found.models[1].route.notices[0]
    assert jitney.perplexity(session(), CORPUS, **options).nll != pytest.approx(alone.nll, rel=1e-4)
    assert jitney.perplexity(session(), CORPUS, prefix_token=alone.prefix_token, **options).nll == alone.nll


def test_the_command_prints_a_table_and_a_plot(tmp_path):
    other = shutil.copyfile(TINY / "qwen2" / "model.gguf", tmp_path / "_a$\\b$.gguf")
    arguments = "compare", LLAMA, other, "--text", CORPUS, "-c", CONTEXT
    found = command(*arguments, "--plot", tmp_path / "plot.png")
    assert found.out.splitlines()[2].split()[:2] == [other.name, "0.4"]
    assert f" {references()['comparison']['kl_mean']:.3f} " in found.out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "must end in" in command(*arguments, "--plot", tmp_path / "plot.txt").refusal
    assert "there is no folder" in command(*arguments, "--plot", tmp_path / "absent" / "plot.png").refusal
