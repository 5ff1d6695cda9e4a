"""Measures what a constraint costs.

    python experiments/structured.py MODEL

Nothing else should be running. Each ratio is the median over rounds in which the two sides take turns.
"""

import argparse

import numpy as np

import jitney

QUESTION = [{"role": "user", "content": "Describe a few rivers of Europe at length, as JSON."}]
TEXT = {"type": "string", "minLength": 40, "maxLength": 200}
RIVER = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "length_km": {"type": "integer"}, "description": TEXT},
    "required": ["name", "length_km", "description"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "a regex that forces nothing": {"regex": "[A-Za-z ,.]{4000}"},
    "a schema of long strings": {"json_schema": {"type": "array", "items": TEXT, "minItems": 100}},
    "a schema of records": {"json_schema": {"type": "array", "items": RIVER, "minItems": 100}},
}


def speeds(session: jitney.Session, trace: jitney.Trace, tokens: int, **settings: object) -> np.ndarray:
    """Tokens and passes a second, from the first token to the last, the host's work included."""
    trace.events.clear()
    turn = session.generate(QUESTION, max_tokens=tokens, temperature=0.8, seed=0, **settings)
    assert len(turn.tokens) == tokens
    first, *rest = (event for event in trace.events if event["name"] == "decode")
    seconds = (rest[-1]["ts"] + rest[-1]["dur"] - first["ts"] - first["dur"]) / 1e6
    return np.array([sum(event["args"][name] for event in rest) for name in ("tokens", "passes")]) / seconds


def cost(model: jitney.Model, tokens: int, rounds: int) -> None:
    session = jitney.Session(model, trace=(trace := jitney.Trace()))
    for name, constraint in CONSTRAINTS.items():
        pairs = [
            [speeds(session, trace, tokens, **settings) for settings in (constraint, {"ignore_eos": True})]
            for _ in range(rounds + 1)
        ]
        by_token, by_pass = np.median([bound / free for bound, free in pairs[1:]], axis=0)  # the first compiles
        print(f"{name}: {by_token:.2f} of plain decoding's tokens a second, and {by_pass:.2f} of its passes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=96, help="generated in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    cost(jitney.load(given.model), given.tokens, given.rounds)
