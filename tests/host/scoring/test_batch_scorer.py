"""`jitney.BatchScorer` on the batches that Ray Data gives. tests/host/jobs/test_cluster.py runs it in Ray."""

import pickle

import numpy as np
import pandas
import pyarrow
import pytest

import jitney
from support.scoring import MODEL, model

GIVEN = {"text": ["the river rose", "", "a café"], "label": [1, 2, 3]}


def test_a_batch_comes_back_as_its_own_kind_with_the_scores_added():
    expected = jitney.score(model(), GIVEN["text"][::2], token_logprobs=True, batch_size=4)
    scorer = jitney.BatchScorer(MODEL, keep_going=True, token_logprobs=True, batch_size=4)
    for batch in (
        {name: np.array(column) for name, column in GIVEN.items()},
        pandas.DataFrame(GIVEN),
        pyarrow.table(GIVEN),
    ):
        result = scorer(batch)
        found = (
            result.to_pydict() if isinstance(batch, pyarrow.Table) else {name: list(result[name]) for name in result}
        )
        assert type(result) is type(batch) and found.items() >= GIVEN.items()
        for name in ("logprob", "perplexity", "n_tokens", "token_logprobs"):
            assert found[name][::2] == [row[name] for row in expected]
        assert np.isnan(found["logprob"][1]) and "empty" in found["error"][1]
    sent = pickle.dumps(scorer)
    assert len(sent) < 2000 and pickle.loads(sent)({"text": ["a café"]})["logprob"] == [expected[1]["logprob"]]


def test_nothing_is_lost_from_a_batch():
    scorer = jitney.BatchScorer(model(), batch_size=4)
    with pytest.raises(jitney.JitneyError, match="row 1: the text to score is empty"):
        scorer(GIVEN)
    with pytest.raises(jitney.JitneyError, match="already has a column 'perplexity'"):
        scorer({"text": ["a"], "perplexity": [3.0]})
    assert len(scorer({"text": []})["logprob"]) == 0
