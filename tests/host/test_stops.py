import random

from jitney.engine.generation.stops import StopMatcher


def test_the_start_of_a_stop_string_does_not_leak():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece) for piece in ["aE", "N", "Db", "more"]] == ["a", "", "", ""]
    assert matcher.stopped
    assert matcher.flush() == ""


def test_held_text_is_released_at_the_end_or_when_it_cannot_match():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece) for piece in ["aE", "N", "EN"]] == ["a", "", "EN"]
    assert (matcher.flush(), matcher.flush(), matcher.stopped) == ("EN", "", False)


def test_the_result_does_not_depend_on_the_pieces():
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 3))]
        pieces = ["".join(rng.choices("abc", k=rng.randint(0, 5))) for _ in range(5)]
        text = "".join(pieces)
        cuts = [text[:start] for end in range(len(text) + 1) for start in range(end) if text[start:end] in stops]
        matcher = StopMatcher(stops)
        assert "".join(map(matcher.push, pieces)) + matcher.flush() == [*cuts, text][0]
        assert matcher.stopped == bool(cuts)


def test_a_stop_string_may_spell_special_tokens():
    def run(*pieces):
        matcher = StopMatcher(["\n<s>user"], {1: "<s>"})
        return "".join(matcher.push(*piece) for piece in pieces) + matcher.flush(), matcher.stopped

    assert run(("a\n", 5), ("", 1), ("user", 6)) == run(("a\n<s", 5), (">user", 6)) == ("a", True)
    assert run(("a\n", 5), ("", 1), ("us", 6)) == run(("a", 5), ("", 1), ("\nus", 6)) == ("a\nus", False)
