import pytest

from fedloc.federation.channel import (
    Channel,
    compute_downlink_capacity_bits,
    compute_uplink_capacity_bits,
)


def test_uplink_capacity():
    # 1000 / 5 · log2(1 + 5 · 3) = 200 · 4
    assert compute_uplink_capacity_bits(1000, 5, 3) == 800


def test_downlink_capacity_uses_worst_link():
    # 1000 · log2(1 + 7)
    assert compute_downlink_capacity_bits(1000, [255, 7, 15]) == 3000


def test_default_link_allows_32000_bits():
    channel = Channel()
    assert channel.compute_uplink_bits(channel.compute_link_snr("pi", None), 16) > 32_000


@pytest.mark.parametrize(
    ("device", "measured_dbm", "snr_db"),
    [
        ("pi", None, 20),
        ("pi", -82, 10),
        ("pi", -1, 30),
        ("far", None, 3),
        ("far", -40, 3),
        ("far", -92, 0),
    ],
)
def test_reported_snr_is_capped(device, measured_dbm, snr_db):
    assert Channel(device_snr_db={"far": 3}).compute_link_snr(
        device, measured_dbm
    ) == pytest.approx(10 ** (snr_db / 10))
