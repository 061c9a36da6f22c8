import pickle

import pytest

from arrowpack.sources.fields import MissingField, find, lookup

RECORD = {
    "a.b": 1,
    "a": {"b": 2, "C.d": [3, {"e": None}]},
    " Text ": 4,
    "x": 5,
    "X": 6,
    "yY": 7,
    "Yy": 8,
}


@pytest.mark.parametrize(
    ("key", "value"),
    [("a.b", 1), ("A.c.d.0", 3), ("a.C.d.-1.e", None), ("text", 4), ("x", 5), ("X", 6)],
)
def test_an_exact_name_wins_and_a_unique_near_one_serves(key, value):
    assert lookup(RECORD, key) == find(RECORD, key, "absent") == value


@pytest.mark.parametrize("key", ["yy", "a.C.d.2", "x.0", "a.", ".", ""])
def test_an_absent_or_ambiguous_key_is_missing(key):
    assert find(RECORD, key, "absent") == "absent"
    with pytest.raises(MissingField):
        lookup(RECORD, key)


def test_the_message_lists_nested_fields_and_escapes_control_characters():
    with pytest.raises(MissingField) as caught:
        lookup({"\x1b[2J": 1, "meta": {"set": 2}}, "meta.source")
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == r'no "meta.source" field (found "\u001b[2J", "meta.set").'
    assert error.found == ["\x1b[2J", "meta.set"]
