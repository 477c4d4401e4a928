import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloc.errors import FedlocError
from fedloc.surveys.scanner_output.readings import replay_file
from support import get_shared_path

IW = (
    "BSS 02:00:00:00:00:10(on wlan0) -- associated\n\tfreq: 2412\n\tSSID: {}\n\tsignal: "
    "-71.00 dBm\n"
)
IWLIST = (
    "wlan0     Scan completed :\n          Cell 01 - Address: 02:00:00:00:00:10\n              "
    '      ESSID:"{}"\n                    Quality=39/70  Signal level=-71 dBm\n'
)
NMCLI = "no:{}:02\\:00\\:00\\:00\\:00\\:10:Infra:1:2412 MHz:48\n"
TERMUX = (
    '[{{"bssid": "02:00:00:00:00:10", "frequency_mhz": 2412, "rssi": -71, "ssid": '
    '"{}", "timestamp": 5}}]'
)


def parse_capture(directory, content):
    (directory / "capture").write_bytes(content)
    return [result.scan.wifi for result in replay_file(directory / "capture")]


@pytest.mark.parametrize(
    ("name", "ap_count", "ap", "rssi_dbm"),
    [
        ("jc/iw-scan0.out", 2, "d0:d0:fd:69:ca:70", -70),
        ("jc/iw-scan2.out", 1, "xx:xx:xx:xx:3e:41", -54),
        ("node-wifi-scanner/iwlist01_ubuntu1404.txt", 29, "00:35:1a:6f:0f:40", -66),
        ("node-wifi-scanner/iwlist02_raspi.txt", 3, "7c:b7:33:ae:3b:05", -70),
        ("node-wifi/nmcli-terse.txt", 13, "31:23:03:1a:9f:1d", -55),
    ],
)
def test_captures_keep_every_ap(name, ap_count, ap, rssi_dbm):
    (result,) = replay_file(get_shared_path(f"scans/{name}"))
    assert len(result.scan.wifi) == ap_count
    assert result.scan.wifi[ap] == rssi_dbm


@pytest.mark.parametrize(
    ("template", "ssid"),
    [
        (IW, "signal: -10.00 dBm"),
        (IW, "BSS 02:00:00:00:00:99(on wlan0)"),
        (IWLIST, 'x" Signal level=-10 dBm'),
        (IWLIST, '"\nSignal level=-10 dBm'),
        (NMCLI, "02\\:00\\:00\\:00\\:00\\:99"),
        (NMCLI, "a\\\\"),
        (IW, "caf\udce9"),
        (TERMUX, json.dumps('", "rssi": -10')[1:-1]),
    ],
)
def test_ssid_cannot_inject_fields(tmp_path, template, ssid):
    assert parse_capture(tmp_path, template.format(ssid).encode(errors="surrogateescape")) == [
        {"02:00:00:00:00:10": -71}
    ]


@pytest.mark.parametrize("template", [IW, IWLIST, NMCLI, TERMUX])
def test_nomap_ap_is_dropped(tmp_path, template):
    assert parse_capture(tmp_path, template.format("home_nomap").encode()) == [{}]


@given(
    st.sampled_from([IW, IWLIST, NMCLI, TERMUX]),
    st.integers(0, 170),
    st.integers(0, 9),
    st.binary(max_size=8) | st.text("0123456789-./:\n ", max_size=9).map(str.encode),
)
def test_corrupt_capture_is_read_or_rejected(tmp_path, template, offset, deleted_count, noise):
    content = template.format("name").encode()
    with contextlib.suppress(FedlocError):
        for wifi in parse_capture(
            tmp_path, content[:offset] + noise + content[offset + deleted_count :]
        ):
            assert all(-105 < rssi_dbm < 0 for rssi_dbm in wifi.values())


@pytest.mark.parametrize(
    "frequency", ['"high"', "9" * 400, "9" * 5000], ids=["text", "huge", "long"]
)
def test_invalid_termux_number_is_rejected(tmp_path, frequency):
    with pytest.raises(FedlocError, match="termux-wifi-scaninfo"):
        parse_capture(tmp_path, TERMUX.format("name").replace("2412", frequency).encode())
