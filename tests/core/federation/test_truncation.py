import numpy as np
import pytest

from fedloc.federation.truncation import truncate_delta
from fedloc.model.schema_delta import SchemaDelta

NAMES = tuple(
    np.random.default_rng(0).bytes(600)[start:][:6].hex(":") for start in range(0, 600, 6)
)
DELTA = SchemaDelta(retired=NAMES, outdated=NAMES[:80], moved=NAMES[:40])


@pytest.mark.parametrize("budget_bytes", [70, 300, 700])
def test_retired_ap_keeps_its_marks(budget_bytes):
    truncated = truncate_delta(DELTA, budget_bytes, np.random.default_rng(1))
    retired_names = set(truncated.retired)
    assert 0 < len(retired_names) < len(NAMES)
    assert set(truncated.outdated) == retired_names.intersection(DELTA.outdated)
    assert set(truncated.moved) == retired_names.intersection(DELTA.moved)
