"""The exported C, outside `firmware-sim`: fuzzed, on an emulated Cortex-M4, and in the sketch."""

import ctypes
import json
import os
import re
import shutil
import subprocess
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

from fedloc.model.decoding import FixStatus
from fedloc.model.fix import REASONS, Fix
from fedloc.model.tracking import Track
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.releases import ReleasePublisher
from fedloc_export.blob import RUNTIME_CODE_BYTES
from fedloc_export.c_source import format_c_bytes
from fedloc_firmware.c_library import CFix
from fedloc_firmware.flash import Flash
from fedloc_firmware.virtual_tag import track_scans
from support import run_cli

C_DIRECTORY = Path(__file__).parent / "c"
WARNING_FLAGS = ["-Wall", "-Wextra", "-Werror"]
STRICT_FLAGS = ["-std=c99", "-pedantic", *WARNING_FLAGS]
SANITIZER_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M4_COMPILER = ["arm-none-eabi-gcc", "-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard"]
TRIAL_COUNT = 500_000 if os.environ.get("FEDLOC_TEST_PROFILE") == "fuzz" else 10_000


def skip_unless_installed(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def run_program(directory, *command):
    """Run `command` in `directory`, check that it succeeds, and return its stdout."""
    result = subprocess.run(
        command,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_fuzzed_blobs_pass_sanitizers(exported, tmp_path):
    sources = [C_DIRECTORY / "fuzz.c", *exported.directory.glob("*.c")]
    run_program(
        tmp_path,
        "gcc",
        "-O1",
        *STRICT_FLAGS,
        *SANITIZER_FLAGS,
        f"-I{exported.directory}",
        *sources,
        "-lm",
    )
    loaded_count = int(run_program(tmp_path, "./a.out", str(TRIAL_COUNT)))
    assert 0.05 < loaded_count / TRIAL_COUNT < 0.6


def test_tracker_matches_python(board):
    rng = np.random.default_rng(0)
    track = Track()
    c_track = ctypes.create_string_buffer(1000)
    names = {None: None, "a": b"a", "b": b"b", "c": b"c"}  # `c_track` stores pointers to these
    time_s = 0.0
    true_xy = np.array([5e6, -40])
    labels = ["a", "a", "a"]
    status = 0
    has_coordinates = True
    covered_cases = set()
    for _ in range(5000):
        elapsed_s = rng.choice([0, 0.5, 2, 5, 31, 200], p=[0.02, 0.1, 0.5, 0.32, 0.05, 0.01])
        if rng.random() < 0.03:
            true_xy = true_xy + rng.normal(0, 20, 2)
            has_coordinates = rng.random() < 0.9
        if rng.random() < 0.2:
            labels[rng.integers(3)] = list(names)[rng.integers(4)]
            status = int(rng.choice(3, p=[0.8, 0.1, 0.1]))
        position = [*(true_xy + rng.normal(0, 2, 2)), rng.integers(16, 80) / 8]
        x, y, radius_m = position if has_coordinates else [None] * 3
        reason = REASONS[FixStatus(status)] if status else None
        raw_fix = Fix("", *labels[:2], x, y, labels[2], radius_m, reason)
        time_s += elapsed_s
        expected = track.update(raw_fix, time_s).hide_if_unknown()
        fix = CFix(status, has_coordinates, *(names[label] for label in labels), *position)
        board.library.fedloc_track_update(c_track, ctypes.c_double(elapsed_s), ctypes.byref(fix))
        assert REASONS.get(fix.status) == expected.reason
        assert [fix.building, fix.floor, fix.room] == [
            names[label] for label in (expected.building, expected.floor, expected.room)
        ]
        actual = (fix.x_m, fix.y_m, fix.radius_m) if fix.has_position else (None,) * 3
        assert actual == pytest.approx((expected.x, expected.y, expected.radius_m), abs=0.002)
        covered_cases.add((fix.status, fix.has_position))
    assert len(covered_cases) == 4


@skip_unless_installed("arm-none-eabi-gcc")
def test_cortex_m4_memory_footprint(board_directory, tmp_path):
    run_program(tmp_path, *CORTEX_M4_COMPILER, *STRICT_FLAGS, "-c", *board_directory.glob("*.c"))
    objects = sorted(path.name for path in tmp_path.glob("*.o"))
    rows = map(str.split, run_program(tmp_path, "arm-none-eabi-size", *objects).splitlines()[1:])
    flash_bytes = {}
    for text_bytes, data_bytes, bss_bytes, *_, name in rows:
        flash_bytes[name] = int(text_bytes)
        assert int(data_bytes) == 0
        assert int(bss_bytes) == 0
    assert 0.8 * RUNTIME_CODE_BYTES < flash_bytes["fedloc.o"] <= RUNTIME_CODE_BYTES
    assert flash_bytes["fedloc_model.o"] == (board_directory / "model.bin").stat().st_size
    undefined_symbols = run_program(tmp_path, "arm-none-eabi-nm", "-u", *objects)
    assert "memcpy" in undefined_symbols
    assert "alloc" not in undefined_symbols
    assert "printf" not in undefined_symbols


def write_recording_header(path, board, scans):
    """Write `scans`, and the interpreter's input and outputs for each, as C arrays."""
    inputs = b""
    outputs = b""
    sizes = board.model.output_sizes[: board.model.output_count]
    for scan in scans:
        board.locate(scan)
        inputs += board.interpreter.input.tobytes()
        outputs += b"".join(map(ctypes.string_at, board.interpreter.invoke(), sizes))
    readings = list(map(board.pack_readings, scans))
    byte_arrays = {"readings": b"".join(readings), "inputs": inputs, "outputs": outputs}
    uint32_arrays = {
        "starts": accumulate(map(len, readings), initial=0),
        "times_ms": (round(1000 * scan.time_s) for scan in scans),
    }
    lines = [f"#define SCANS {len(scans)}\n"]
    for name, content in byte_arrays.items():
        lines.append(f"const uint8_t {name}[] = {{{format_c_bytes(content)}}};\n")
    for name, values in uint32_arrays.items():
        lines.append(f"const uint32_t {name}[] = {{{','.join(map(str, values))}}};\n")
    path.write_text("".join(lines))


@skip_unless_installed("arm-none-eabi-gcc", "qemu-system-arm")
def test_cortex_m4_matches_host(board, board_directory, synthetic_site, tmp_path):
    scans = list(synthetic_site.generate_walk(np.random.default_rng(0), 25))
    write_recording_header(tmp_path / "recording.h", board, scans)
    linker_flags = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm"]
    sources = [C_DIRECTORY / "cortex_m4.c", *board_directory.glob("*.c")]
    run_program(
        tmp_path,
        *CORTEX_M4_COMPILER,
        *WARNING_FLAGS,
        "-I.",
        f"-I{board_directory}",
        *sources,
        *linker_flags,
    )
    qemu_options = ["-M", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]
    stdout = run_program(tmp_path, "qemu-system-arm", *qemu_options, "-kernel", "a.out")
    expected = [fix.as_dict() for fix in track_scans(board, Flash(0), scans)]
    assert len(expected) == len(scans)
    assert len({fix["room"] for fix in expected}) > 5
    assert list(map(json.loads, stdout.splitlines())) == [
        pytest.approx(fix, abs=0.003) for fix in expected
    ]


def build_sketch(directory, *libraries):
    run_program(directory, "gcc", "-c", *SANITIZER_FLAGS, *directory.glob("*.c"))
    sources = [C_DIRECTORY / "sketch_host.cpp", *directory.glob("*.o")]
    includes = ["-I.", f"-I{C_DIRECTORY / 'fakes'}"]
    run_program(
        directory,
        "g++",
        "-std=c++17",
        *WARNING_FLAGS,
        *SANITIZER_FLAGS,
        *includes,
        *sources,
        *libraries,
    )


def parse_sketch_fixes(stdout, prefix):
    lines = (line.partition(" ") for line in stdout.splitlines())
    return [json.loads(payload) for line_prefix, _, payload in lines if line_prefix == prefix]


@skip_unless_installed("g++")
def test_sketch_ignores_opted_out_networks(board_directory, tmp_path):
    sketch = shutil.copytree(board_directory, tmp_path / "sketch")
    build_sketch(sketch)
    for ssid, status in {"office": "ok", "home_nomap": "unknown", "a_optout_b": "unknown"}.items():
        fixes = parse_sketch_fixes(run_program(sketch, "./a.out", ssid), "serial")
        assert [fix["status"] for fix in fixes] == [status] * 4


@skip_unless_installed("g++")
@pytest.mark.skipif(not Path("/usr/include/mbedtls").exists(), reason="Mbed TLS is not installed")
def test_sketch_verifies_release_with_mbed_tls(files, model, tmp_path):
    for name in ("trusted", "foreign"):
        FleetPki(tmp_path / name).initialize(["localhost"], None, None, model.metadata.site_id)
    enrolment = tmp_path / "tag.fedloc"
    sketch = tmp_path / "sketch"
    FleetPki(tmp_path / "trusted").enroll(
        "tag", "device", enrolment.write_bytes, publish_fixes=True
    )
    export_command = (
        "coordinator",
        "export",
        files / "seed.tflite",
        "--target",
        "board",
        "-o",
        sketch,
    )
    assert "A board cannot reach" in run_cli(*export_command, "--enrolment", enrolment).stderr
    assert (sketch / "fedloc_secrets.h").stat().st_mode & 0o077 == 0
    build_sketch(sketch, "-lmbedx509", "-lmbedcrypto")
    for name, versions in {"foreign": [], "trusted": [7] * 4}.items():
        for message in ReleasePublisher(tmp_path / name).build_messages(
            model.with_metadata(version=7)
        ):
            (sketch / message.topic).parent.mkdir(parents=True, exist_ok=True)
            (sketch / message.topic).write_bytes(message.payload)
        stdout = run_program(sketch, "./a.out", "office")
        assert stdout.startswith("joined mqtts://localhost:8883\n")
        fixes = parse_sketch_fixes(stdout, f"fedloc/{model.metadata.site_id}/devices/tag/fix")
        assert [fix["model_version"] for fix in fixes] == versions


@pytest.fixture(scope="module")
def enrolled_sketch(files, model, tmp_path_factory):
    """The directory of a compiled fleet tag, with a release for it to download."""
    if not (shutil.which("g++") and Path("/usr/include/mbedtls").exists()):
        pytest.skip("g++ or Mbed TLS is not installed")
    directory = tmp_path_factory.mktemp("enrolled")
    pki = FleetPki(directory / "fleet")
    pki.initialize(["localhost"], None, None, model.metadata.site_id)
    pki.enroll("tag", "device", (directory / "tag.fedloc").write_bytes)
    sketch = directory / "sketch"
    options = ("--target", "board", "-o", sketch, "--enrolment", directory / "tag.fedloc")
    run_cli("coordinator", "export", files / "seed.tflite", *options)
    build_sketch(sketch, "-lmbedx509", "-lmbedcrypto")
    for message in ReleasePublisher(directory / "fleet").build_messages(model):
        (sketch / message.topic).parent.mkdir(parents=True, exist_ok=True)
        (sketch / message.topic).write_bytes(message.payload)
    return sketch


@pytest.mark.parametrize("scenario", ["out_of_reach", "returns", "auth_fail", "moves"])
def test_sketch_keeps_locating(enrolled_sketch, scenario):
    stdout = run_program(enrolled_sketch, "./a.out", "office", scenario)
    assert len(parse_sketch_fixes(stdout, "serial")) >= 22  # of 24 intervals


@pytest.mark.parametrize(
    ("scenario", "expected_aps"),
    [
        ("second_is_stronger", [1]),
        ("moves", [0, 1]),
        ("fluctuates", [0]),
        ("returns", [0]),
        ("auth_fail", [0]),
        ("assoc_leave", [0, 0]),
    ],
)
def test_sketch_associates_with_strongest_ap(enrolled_sketch, scenario, expected_aps):
    stdout = run_program(enrolled_sketch, "./a.out", "office", scenario)
    assert re.findall(r"^associated (\d)", stdout, re.MULTILINE) == list(map(str, expected_aps))
