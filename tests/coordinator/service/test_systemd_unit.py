import shutil

import pytest

from support import run_cli


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_unit_passes_systemd_analyze(tmp_path, processes):
    state_option = ("--state", tmp_path / "100% my fleet")
    run_cli("coordinator", "init", *state_option)
    unit_text = run_cli("coordinator", "unit", *state_option).stdout
    assert "100%% my fleet" in unit_text
    unit_path = tmp_path / "fedloc-coordinator.service"
    unit_path.write_text(unit_text)
    verifier = processes.spawn(["systemd-analyze", "verify", str(unit_path)])
    verifier.finish()
    assert "fedloc-coordinator" not in verifier.output
