import pytest

from fedloc.surveys.outlines import is_self_intersecting


@pytest.mark.parametrize(
    ("polygon", "expected"),
    [
        ([(0, 0), (4, 0), (0, 4)], False),
        ([(0, 0), (4, 0), (4, 0), (4, 4), (0, 4), (0, 0)], False),
        ([(0, 0), (1, 0), (1, 1), (2, 1), (2, 0), (3, 0), (3, 3), (0, 3)], False),
        ([(1, 1), (1, 1), (1, 1)], False),
        ([(0, 0), (4, 4), (4, 0), (0, 4)], True),
        ([(0, 0), (2, 2), (4, 4), (4, 0), (2, 2), (0, 4)], True),
    ],
    ids=["triangle", "repeats", "collinear-edges", "point", "crossing", "crossing-at-corner"],
)
def test_self_intersection(polygon, expected):
    assert is_self_intersecting(polygon) == expected
