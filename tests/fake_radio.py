"""A fake WiFi tool, so that a real device process detects the APs that a test chooses."""

import json
import os

_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
sleep 0.05
echo >> calls
awk -v n="$(wc -l < calls)" '{ scans[NR - 1] = $0 } END { print scans[n % NR] }' scans
"""


class FakeRadio:
    def __init__(self, directory, scans):
        directory.mkdir()
        self.directory = directory
        (directory / "termux-wifi-scaninfo").write_text(_SCRIPT)
        (directory / "termux-wifi-scaninfo").chmod(0o755)
        self.arguments = ("--scanner", "termux", "--interval", 0.2)
        self.env = os.environ | {"PATH": f"{directory}:{os.environ['PATH']}"}
        self.set_scans(scans)

    def set_scans(self, scans):
        """Return `scans` in a cycle. A single scan therefore looks like a cached one."""
        lists = ([{"bssid": ap, "rssi": dbm} for ap, dbm in scan.wifi.items()] for scan in scans)
        self._write_outputs(map(json.dumps, lists))

    def fail(self):
        self._write_outputs(["[]"])

    def _write_outputs(self, lines):
        (self.directory / "next").write_text("\n".join(lines) + "\n")
        (self.directory / "next").replace(self.directory / "scans")
