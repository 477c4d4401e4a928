"""A digest covers a fixed list of values, whatever fields the records gain."""

import hashlib
from collections import namedtuple
from dataclasses import make_dataclass, replace

import numpy as np
import pytest

from fedloc.model.metadata import ModelMetadata
from fedloc.model.model import Model
from fedloc.model.schema import Ap, GridCell, OutdatedAp, Room, Schema

SCHEMA = Schema(
    aps=(Ap("a", -50, ("b",), 2),),
    buildings=("A",),
    floors=("1",),
    rooms=(Room("A", "1", "Lab", True),),
    grid_cells=(GridCell("A", 1, 2, 3, 4, "1"),),
    cell_m=4.0,
    outdated=(OutdatedAp(3, ("c",)),),
)
MODEL = Model(ModelMetadata(site_id="site", schema=SCHEMA), np.arange(4, dtype="<f4"))
DIGESTED_JSON = (
    b'[{"trunk":[256,128],"floor_width":64,"location_width":128,"hierarchical":true,'
    b'"location":"places","trunk_dropout":[0.1,0.0],"branch_dropout":0.0},'
    b'{"exponent":3.2,"scale":30.0},'
    b'{"aps":[["a",-50,["b"],2]],"buildings":["A"],"floors":["1"],"rooms":[["A","1","Lab",true]],'
    b'"places":[["A",1,2,3,4,"1"]],"cell_m":4.0,"origin_m":[0,0],"extent_m":1.0,'
    b'"outdated":[[3,["c"]]]}]'
)


def test_digest_format():
    assert MODEL.digest == hashlib.sha256(DIGESTED_JSON + MODEL.weights.tobytes()).hexdigest()


@pytest.mark.parametrize("name", ["architecture", "features", "schema"])
def test_new_record_field_keeps_digest(name):
    record = getattr(MODEL.metadata, name)
    extended_type = make_dataclass(
        "Extended", [("extra", int, 1)], bases=(type(record),), frozen=True
    )
    values = {field: getattr(record, field) for field in record.__dataclass_fields__}
    assert MODEL.with_metadata(**{name: extended_type(**values)}).digest == MODEL.digest


@pytest.mark.parametrize("table", ["aps", "rooms", "grid_cells", "outdated"])
def test_new_entry_field_keeps_digest(table):
    (entry,) = getattr(SCHEMA, table)
    extended_entry = namedtuple("Extended", [*entry._fields, "extra"])(*entry, 1)
    schema = replace(SCHEMA, **{table: (extended_entry,)})
    assert MODEL.with_metadata(schema=schema).digest == MODEL.digest
