from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import pytest

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.storage.formats import Format
from fedloc.storage.serialization import Key, Range, from_json, from_plain, to_json


class Row(NamedTuple):
    name: str
    added: int = 7


@dataclass(frozen=True)
class Record:
    rows: tuple[Row, ...]
    added: str = "default"


def test_records_and_rows_can_gain_fields_in_either_direction():
    assert from_json(Record, '{"rows": [["a"]]}') == Record((Row("a", 7),), "default")
    assert from_json(Record, '{"rows": [["a", 1, "later"]], "later": 1}') == Record((Row("a", 1),))
    with pytest.raises(ValueError, match="'later' is not one of"):
        from_plain(Record, {"rows": [], "later": 1})


def test_migrations_run_in_order_from_the_version_found():
    steps = (lambda d: d.update(added=d["added"] + "2"), lambda d: d.update(added=d["added"] + "3"))
    text, format = '{{"format": {}, "rows": [], "added": ""}}', Format("thing", steps)
    assert [from_json(Record, text.format(n), format).added for n in (1, 2, 3)] == ["23", "3", ""]
    with pytest.raises(FedlocError, match="Upgrade"):
        from_json(Record, text.format(4), format)


@dataclass(frozen=True)
class Renamed:
    row_count: Annotated[int, Key("rows"), Range(0, 9)] = 0
    weights: Annotated[Mapping[str, tuple[float, float]], Key("w")] = field(default_factory=dict)

    def __post_init__(self):
        if self.row_count == 8:
            raise KeyError("a bug")


def test_key_is_independent_of_field_name():
    assert to_json(Renamed(3)) == b'{"rows":3,"w":{}}'
    assert from_json(Renamed, '{"rows": 3, "row_count": 5}') == Renamed(3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rows": "3"}', "rows: '3' should be a whole number"),
        ('{"rows": true}', "rows: True should be a whole number"),
        ('{"rows": 10}', "rows: 10 should be from 0 to 9"),
        ('{"w": {"a": [1, NaN]}}', "w: nan should be a number"),
        ('{"w": {"a": "12"}}', "w: '12' should be a list of 2"),
        ('{"w": []}', "w: [] should be a table"),
    ],
)
def test_invalid_value_is_named(text, message):
    with pytest.raises(InvalidDataError) as raised:
        from_json(Renamed, text)
    assert str(raised.value) == message


def test_bug_in_validation_propagates():
    with pytest.raises(KeyError, match="a bug"):
        from_json(Renamed, '{"rows": 8}')
