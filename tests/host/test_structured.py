"""Structured output. Loops with callbacks miss the persistent cache, so most tests share one batch of four rows."""

import itertools
import json
import re

import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
from scipy import special

import jitney
from jitney import JitneyError, Trace
from jitney.decode.constraints import RECENT
from jitney.engine.generation import grammars
from jitney.engine.settings import Settings
from support import cli
from support.backends import needs_native
from support.data import TINY
from support.sessions import compilations, ids, session_of, tiny
from support.text import SPM_FOLDER

pytestmark = needs_native


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 5}
PERSON = record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120})
SCHEMAS = [
    PERSON,
    {"enum": ["red", "grün", "青", None, 3]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    {"anyOf": [record(cat=SHORT), record(dog={"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 99})]},
    {"$ref": "#/$defs/list", "$defs": {"list": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/list"}]})}},
    {"type": "array", "prefixItems": [{"const": 'a "b"\n'}, SHORT], "items": False, "minItems": 2},
    {"type": "object", "properties": {"é": SHORT, "n": {"type": "null"}}, "additionalProperties": False},
]
MANY = {"batch_size": 4, "temperature": 1.0, "seed": 0, "max_tokens": 80, "logprobs": True}
LETTER = r"Dear reader, the ferry leaves at [1-9] o'clock from pier [A-D]\. Bring (a coat|nothing)\."


def outcome(turn):
    return turn.tokens, turn.token_logprobs, turn.sampling_logprobs, turn.finish_reason


def test_200_answers_under_ten_schemas_validate():
    turns = session_of().generate_many([ids(3, n) for n in range(10)], n=20, json_schema=SCHEMAS, **MANY)
    ended = [(SCHEMAS[at // 20], turn.text) for at, turn in enumerate(turns) if turn.finish_reason != "length"]
    for schema, text in ended:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len(ended) > 180 and len({text for _, text in ended}) > 80


def test_rows_have_their_own_constraints_and_a_free_row_is_untouched():
    session, prompts = session_of(), [ids(4, n) for n in range(4)]
    gbnf = '# sums\nroot ::= digit ("+" digit){2}\ndigit ::= [0-9]'
    lark = 'start: "(" start ")" | WORD\nWORD: /[a-c]{3}/'
    turns = session.generate_many(prompts, regex=[LETTER, None, None, None], grammar=[None, gbnf, lark, None], **MANY)
    for turn, pattern in zip(turns, (LETTER, r"\d\+\d\+\d", r"\(*[a-c]{3}\)*"), strict=False):
        assert re.fullmatch(pattern, turn.text) and turn.finish_reason == "stop"
    assert turns[2].text.count("(") == turns[2].text.count(")")
    assert outcome(turns[3]) == outcome(session.generate_many(prompts, **MANY)[3])
    with compilations() as compiled:
        session.generate_many(prompts, json_schema=PERSON, **MANY)
    assert compiled == []


def test_the_distribution_is_the_models_among_the_allowed_tokens():
    session, tokenizer, found = session_of(), tiny().tokenizer, []
    (turn, *_) = session.generate_many([ids(5)], n=4, regex="[0-9]", **MANY)
    session.score(jitney.Span(ids(5) + turn.tokens[:1], 5), on_logits=lambda _, logits: found.append(logits))
    digits = [token for token in range(tokenizer.size) if re.fullmatch(b"[0-9]", tokenizer.token_bytes(token))]
    expected = special.log_softmax(found[0][digits])[digits.index(turn.tokens[0])]
    assert turn.sampling_logprobs[0] == pytest.approx(expected, abs=1e-5) and turn.tokens[1] in tokenizer.stop_ids


@pytest.mark.parametrize("architecture", ["llama", pytest.param("qwen35", marks=pytest.mark.exhaustive)])
def test_forced_tokens_share_a_pass_and_keep_their_logprobs(architecture):
    session = session_of(architecture, trace=(trace := Trace()))
    (turn, *_) = session.generate_many([ids(5)], n=4, regex=LETTER, **MANY)
    assert len(turn.tokens) > 40 and sum(event["args"].get("passes", 0) for event in trace.events) <= 10
    scores = session_of(architecture).score(jitney.Span(ids(5) + turn.tokens, 5))
    assert turn.token_logprobs == scores.token_logprobs.tolist()
    for budget in (1, 2, 17):
        (cut, *_) = session.generate_many([ids(5)], n=4, regex=LETTER, **MANY | {"max_tokens": budget})
        assert (cut.tokens, cut.finish_reason) == (turn.tokens[:budget], "length")
    (cut, *_) = session.generate_many([ids(5)], n=4, regex=LETTER, stop_tokens=turn.tokens[2:3], **MANY)
    assert cut.tokens == turn.tokens[:3]
    (after, *_) = session.generate_many([ids(5) + cut.tokens], n=4, **MANY)
    assert outcome(after) == outcome(session_of(architecture).generate_many([ids(5) + cut.tokens], n=4, **MANY)[0])


@pytest.mark.parametrize(
    ("draft", "verify"),
    [
        ("model", "rejection"),
        pytest.param("model", "coupled", marks=pytest.mark.exhaustive),
        pytest.param("lookup", "rejection", marks=pytest.mark.exhaustive),
    ],
)
def test_a_draft_changes_no_constrained_answer(draft, verify):
    prompts = [tiny().tokenizer.encode('[true, false, true] {"name": "ab", "age": 3} ' * n) for n in (1, 2)] * 5
    options = MANY | {"json_schema": SCHEMAS, "temperature": float(verify == "coupled")}
    drafter = tiny("qwen3") if draft == "model" else draft
    session = session_of(draft=drafter, verify=verify, spec="throughput_gate=0,min_yield=0")
    turns = session.generate_many(prompts, **options)
    assert list(map(outcome, turns)) == list(map(outcome, session_of().generate_many(prompts, **options)))
    counts = [turn.speculation for turn in turns]
    assert any(each.rejected for each in counts) and (draft == "lookup" or any(each.accepted for each in counts))
    assert counts[0].rounds + counts[0].accepted < len(turns[0].tokens)  # the rest were forced
    for turn, schema in zip(session.generate_many(prompts, **options | {"temperature": 1}), SCHEMAS, strict=True):
        assert turn.finish_reason == "length" or jsonschema.validate(json.loads(turn.text), schema) is None


def test_a_row_with_no_token_left_fails_alone():
    session, banned = session_of(), {tiny().tokenizer.encode("x", bos=False)[0]: -np.inf}
    options = {"regex": "x", "max_tokens": 4}
    with session.batch(4) as batch:
        failing, other = batch.submit(ids(3), logit_bias=banned, **options), batch.submit(ids(3), **options)
        while batch:
            batch.step()
    assert (failing.turn.finish_reason, failing.turn.tokens, other.turn.text) == ("cancelled", [], "x")
    assert "no token to choose" in str(failing.error) and other.error is None
    with pytest.raises(JitneyError, match="no token to choose"):
        session.generate_many([ids(3)], n=4, logit_bias=banned, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": {"not": {"type": "string"}}}, "cannot be enforced.*not"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "cannot be enforced.*colour"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced.*minimum"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "cannot be enforced.*absent"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": {"items": {"minProperties": 2}}}, "cannot be enforced.*minProperties"),
        ({"json_schema": record(id={"enum": [2**53 + 1]})}, "cannot be enforced.*9007199254740993"),
        ({"json_schema": {"type": "integer", "minimum": 2**63}}, "cannot be enforced.*minimum"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "cannot be enforced.*use anyOf"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced: no token"),
        ({"json_schema": {"name": "person", "strict": True, "schema": PERSON}}, "OpenAI's wrapper"),
        ({"json_schema": False}, "cannot be enforced: Unsatisfiable"),
        ({"json_schema": '{"type": "object"}'}, "must be a dict, not str"),
        ({"json_schema": {"enum": [{1}]}}, "is not JSON"),
        ({"regex": "(a"}, "(?s)cannot be enforced.*unclosed group"),
        ({"regex": "(?=a)b"}, "(?s)cannot be enforced.*look-around"),
        ({"grammar": "start: missing"}, "cannot be enforced.*missing"),
        ({"grammar": "root ::= missing"}, "cannot be enforced.*missing"),
        ({"regex": "a", "grammar": "start: /a/"}, "one constraint"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_with_the_reason(settings, message):
    with pytest.raises(JitneyError, match=message):
        session_of().batch().submit([5], **settings)


def matcher_of(tokenizer, **constraint):
    return grammars.matcher_for(
        Settings.checked(**constraint).constraint, tokenizer, tokenizer.size, 0, tokenizer.stop_ids
    )


def place(tokens):
    return len(tokens), ([0] * RECENT + tokens)[-RECENT:]


def accepts(schema, text):
    tokenizer = tiny().tokenizer
    matcher, tokens = matcher_of(tokenizer, json_schema=schema), []
    while tokenizer.decode(tokens) != text or not tokens:
        rest = text.removeprefix(tokenizer.decode(tokens)).encode()
        bits = np.unpackbits(matcher.allowed(*place(tokens)).view(np.uint8), bitorder="little")
        fitting = [token for token in np.flatnonzero(bits).tolist() if rest.startswith(tokenizer.token_bytes(token))]
        if not fitting:
            return False
        tokens.append(fitting[0])
    mask = matcher.allowed(*place(tokens))
    return any(mask[token // 32] >> token % 32 & 1 for token in tokenizer.stop_ids)


@pytest.mark.parametrize("kind", [pytest.param("integer", marks=pytest.mark.exhaustive), "number"])
@pytest.mark.parametrize(("low", "high"), [("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")])
def test_a_number_is_allowed_just_if_it_is_within_its_bounds(kind, low, high):
    bounds = [-12, -1.5, -1, -0.25, 0, 0.5, 1, 1.25, 10]
    numbers = [*bounds, -13, -11.9, -1.75, -1.1, -0.9, 0.001, 0.9, 1.1, 9.9, 10.5]
    for least, most in itertools.combinations(bounds, 2):
        schema = {"type": kind, low: least, high: most}
        valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, numbers))
        if valid:
            assert [number for number in numbers if accepts(schema, str(number))] == valid, schema
            assert 0 in valid or not any(accepts(schema, zero) for zero in ("-0", "0.0", "-0.0")), schema


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (True, [[1], "a"], []),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(10**18), 10**18], [2**63]),
        (record(minProperties={"const": {"minProperties": 5}}), [{"minProperties": {"minProperties": 5}}], [{}]),
        (
            {"type": "string", "format": "date"},
            ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-29", "2023-03-29", "0001-02-19"],
            ["2023-02-29", "1900-02-29", "2024-02-30", "0000-01-01"],
        ),
    ],
)
def test_corners_of_schemas(schema, valid, invalid):
    assert [value for value in valid + invalid if accepts(schema, json.dumps(value))] == valid


@pytest.mark.parametrize("text", ["ab cd", " leading", "\n\nlines", "é😀 \ufb01", "</s>"])
def test_forced_tokens_spell_the_text_under_sentencepiece(text):
    tokenizer = jitney.load_tokenizer(SPM_FOLDER)
    forced = list(matcher_of(tokenizer, grammar=f"start: {json.dumps(text)}").forced(*place([])))
    assert b"".join(map(tokenizer.token_bytes, forced)) == text.encode() and not any(map(tokenizer.is_special, forced))


@pytest.mark.parametrize("grammar", ["start: /[a-c]+/ /[0-9]{9}/", "start: a /[0-9]{9}/\na[max_tokens=5]: /[a-c]+/"])
def test_a_matcher_that_followed_wrong_drafts_answers_as_a_fresh_one(grammar):
    tokenizer, random, tokens = tiny().tokenizer, np.random.default_rng(0), []
    wandering = matcher_of(tokenizer, grammar=grammar)

    def choice(mask):
        return int(random.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))))

    while not tokenizer.stop_ids.intersection(tokens):
        drafts = list(tokens)
        while len(drafts) < len(tokens) + 4 and (mask := wandering.allowed(*place(drafts))) is not None:
            drafts.append(choice(mask) if random.random() < 0.8 else 200)
        fresh = matcher_of(tokenizer, grammar=grammar)
        expected = [fresh.allowed(*place(tokens[:count])) for count in range(len(tokens) + 1)][-1]
        np.testing.assert_array_equal(wandering.allowed(*place(tokens)), expected)
        tokens.append(choice(expected))
    assert re.fullmatch("[a-c]+[0-9]{9}", tokenizer.decode(tokens))


@pytest.mark.exhaustive
def test_a_processor_cannot_bring_back_what_the_grammar_forbids_on_xla():
    turn = session_of(backend="xla").generate([5], regex=LETTER, processors=lambda logits, *_: jnp.zeros_like(logits))
    assert re.fullmatch(LETTER, turn.text)


@pytest.mark.exhaustive
def test_devices_with_memory_of_their_own_get_the_same_masks():
    session = session_of(mesh="data=2")
    options = MANY | {"regex": [LETTER, "[a-z]{5}", None], "temperature": 0, "batch_size": 4}
    found, expected = (each.generate_many([ids(5)] * 3, **options) for each in (session, session_of()))
    assert [turn.tokens for turn in found] == [turn.tokens for turn in expected] and re.fullmatch(LETTER, found[0].text)


def test_the_flags(tmp_path):
    def generate(*flags):
        prompts.write_text("a\nb\nc\n")
        common = ["--prompts", prompts, "--precision", "exact", "--batch-size", 4, "-n", 20]
        return cli.jitney("generate", TINY / "llama" / "model.gguf", *common, *flags)

    def texts(*flags):
        return [json.loads(line)["text"] for line in generate(*flags).out.splitlines()]

    prompts, file = tmp_path / "prompts.txt", tmp_path / "constraint"
    file.write_bytes(b"\xef\xbb\xbf" + json.dumps({"const": {"é": 1}}, ensure_ascii=False, indent=1).encode())
    assert list(map(json.loads, texts("--json-schema", file))) == [{"é": 1}] * 3
    file.write_bytes(b'root ::= "yes" tail\r\ntail ::= "!"\r\n')
    assert texts("--grammar", file) == ["yes!"] * 3
    seven, nine = (tiny().tokenizer.encode(digit, bos=False)[0] for digit in "79")
    bias = ["--logit-bias", f"{seven}=100", "--logit-bias", f"{nine}=50"]
    assert texts("--regex", "[0-9]{2}", *bias, "--presence-penalty", 40, "--frequency-penalty", 40) == ["79"] * 3
    assert "is not JSON" in generate("--json-schema", file).refusal
    assert "as in 15=-2.5" in generate("--logit-bias", "15+1").refusal
