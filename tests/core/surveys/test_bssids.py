import pytest

from fedloc.surveys.bssids import extract_bssid, resolve_ap_names
from fedloc.surveys.scan import normalize_ap_name

BSSID = "02:1a:0b:c3:04:f5"
GENERIC_SPELLINGS = [
    f"{BSSID}:",
    f"wifi-{BSSID}",
    f"Wi-Fi {BSSID}",
    f"MAC:{BSSID.upper()}",
    f"'{BSSID}'",
    f"[{BSSID}]",
    f"RSSI ({BSSID}) [dBm]",
    f"\u200b{BSSID};",
    "mac-02-1a-0b-c3-04-f5",
    "rssi_02_1a_0b_c3_04_f5",
    "X02.1a.0b.c3.04.f5",
    "02 1A 0B C3 04 F5",
    r"02\:1A\:0B\:C3\:04\:F5",
    "2:1a:b:c3:4:f5",
    "021a.0bc3.04f5",
    "021a-0bc3-04f5",
    "0x021A0BC304F5",
    "wifi_021a0bc304f5",
]
QUALIFIED_SPELLINGS = [f"eduroam ({BSSID})", f"wlan0:{BSSID}", f"{BSSID}_2437", f"BT Hub {BSSID}"]
OTHER_LABELS = [
    "WAP001",
    f"bluetooth-{BSSID}",
    f"{BSSID}:00:11",
    f"{BSSID} 02:1a:0b:c3:04:f6",
    "02:1a:0b:c3:04",
    "sensor 000000000017",
    "123e4567-e89b-12d3-a456-426614174000",
]


@pytest.mark.parametrize("name", GENERIC_SPELLINGS)
def test_generic_decoration_is_removed(name):
    assert normalize_ap_name(name) == BSSID


@pytest.mark.parametrize("name", QUALIFIED_SPELLINGS)
def test_unique_qualified_name_is_resolved(name):
    assert resolve_ap_names([name, "WAP001"]) == [BSSID, "WAP001"]


@pytest.mark.parametrize("name", OTHER_LABELS)
def test_other_label_has_no_bssid(name):
    assert extract_bssid(name) is None


@pytest.mark.parametrize(
    "names", [[f"rx1-{BSSID}", f"rx2-{BSSID}"], [f"{BSSID}_min", BSSID], [f"{BSSID}:", BSSID]]
)
def test_names_sharing_bssid_stay_distinct(names):
    assert resolve_ap_names(names) == names


def test_generic_name_takes_precedence():
    assert resolve_ap_names([f"{BSSID}_min", f"wifi-{BSSID}"]) == [f"{BSSID}_min", BSSID]
