"""A GGUF file's tokenizer as the files of a Hugging Face folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, processors

from jitney.model.files.locate import MORE_TEMPLATES
from jitney.model.text.bpe import PipelineEncoder
from jitney.model.text.from_gguf import PREFIX, GgufTokenizer
from jitney.model.text.tokenizer import Tokenizer
from jitney.model.text.vocabulary import SPACE, Kind, Vocabulary


def token_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """For config.json, where the defaults of transformers' classes would be another vocabulary's ids."""
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}


def write_tokenizer(metadata: Mapping[str, Any], folder: Path) -> None:
    source = GgufTokenizer(metadata)
    vocabulary = source.vocabulary()
    conventions = source.conventions(vocabulary)
    encoder, named = source.encoder(vocabulary, conventions), conventions.named
    if isinstance(encoder, PipelineEncoder):
        pipeline = encoder.pipeline()
    else:
        scores = metadata.get(PREFIX + "scores", [0] * len(vocabulary.pieces))
        pipeline = _from_scores(vocabulary, scores, conventions.spellings.get("unk_token"))
    pipeline.decoder = decoders.ByteLevel() if vocabulary.byte_level else _space_decoder(vocabulary.space_prefix)
    pipeline.add_tokens(
        [
            tokenizers.AddedToken(marker.text, rstrip=marker.swallows_after, normalized=False, special=marker.special)
            for marker in vocabulary.markers
        ]
    )
    if conventions.adds_bos:
        bos = {"id": "bos", "ids": [named["bos"]], "tokens": [vocabulary.pieces[named["bos"]]]}
        pipeline.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [bos])
    pipeline.save(str(folder / "tokenizer.json"))

    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    generation = {"bos_token_id": named.get("bos"), "eos_token_id": sorted(conventions.stop_ids) or None}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, **conventions.spellings}, indent=2) + "\n")
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    for name, template in conventions.chat_templates.items():
        # A template's name comes from the file, and must not lead out of the folder.
        own = folder / MORE_TEMPLATES / f"{''.join(letter if letter.isalnum() else '_' for letter in name)}.jinja"
        file = folder / "chat_template.jinja" if name == "default" else own
        file.parent.mkdir(exist_ok=True)
        file.write_text(template, "utf-8")


def _from_scores(vocabulary: Vocabulary, scores: Sequence[float], unknown: str | None) -> tokenizers.Tokenizer:
    """SentencePiece merges the pair that makes the piece with the best score, so that orders the merges."""
    pieces = vocabulary.pieces
    ids = {piece: token for token, piece in enumerate(pieces)}
    normal = {piece for piece, token in ids.items() if vocabulary.kinds[token] == Kind.NORMAL}
    best_first = sorted(normal, key=lambda piece: (-scores[ids[piece]], ids[piece]))
    halves = ((piece[:at], piece[at:]) for piece in best_first for at in range(1, len(piece)))
    merges = [pair for pair in halves if normal.issuperset(pair)]
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    leading = [normalizers.Prepend(SPACE)] * vocabulary.space_prefix
    pipeline.normalizer = normalizers.Sequence([*leading, normalizers.Replace(" ", SPACE)])
    return pipeline


def _space_decoder(strips: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)
