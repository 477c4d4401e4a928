"""Runs the device under qemu-user, on Debian Bookworm's ARM Python with the real tflite-runtime.

    .venv/bin/python tests/on_arm.py WORK_DIR [arm64] [armhf]

Not part of the default tests: it needs Debian's qemu-user-static and mosquitto, and downloads
about 200 MB. It checks that fixes match this machine's, that `edge-client train` gives as good a
model, that adaptation adds new APs, and that two rounds end on the same digest.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import requires
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.write import write_survey
from fedloc_coordinator.demo.synthetic import Radio, SyntheticSite
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_export.model_file import read_model, write_model
from support import Processes, measure_error_m, run_cli, run_json, train_small_model

REPOSITORY = Path(__file__).parents[1]
DEBIAN_LIBRARIES = ("numpy", "cryptography", "markupsafe")
"""These have compiled code, so they come from Debian, as on a 32-bit Pi."""
ARCHITECTURES = {
    "arm64": ("aarch64", "aarch64-linux-gnu"),
    "armhf": ("armv7l", "arm-linux-gnueabihf"),
}
CPUINFO = (
    "processor\t: 0\nFeatures\t: half thumb fastmult vfp edsp neon vfpv3 vfpv4 fp asimd\nCPU "
    "implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\n"
    "CPU revision\t: 4\n\n"
)
ADAPTATION_SCRIPT = """
import pathlib, sys
from fedloc.surveys.files.read import read_survey
from fedloc.upkeep.alone import kept_up
from fedloc_export.model_file import read_model
model, scans = map(pathlib.Path, sys.argv[1:])
old = read_model(model)
new = kept_up(old, read_survey(scans, need_labels=False))
print(len(old.metadata.schema.aps), len(new.metadata.schema.aps))
"""


def run_program(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)


def list_pure_requirements():
    """Return the dependencies in pyproject.toml and theirs, without `DEBIAN_LIBRARIES`.

    pip cannot resolve these itself, because it would require ARM wheels of the excluded libraries.
    """
    pending = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    environment = {"python_version": "3.11", "python_full_version": "3.11.2", "extra": ""}
    requirements = set()
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.marker and not requirement.marker.evaluate(environment):
            continue
        name = canonicalize_name(requirement.name)
        specification = f"{name}{requirement.specifier}"
        if name not in DEBIAN_LIBRARIES and specification not in requirements:
            requirements.add(specification)
            pending += requires(name) or []
    return sorted(requirements)


def build_sysroot(root, architecture):
    """Unpack Debian's Python and libraries for `architecture` into `root`, and add the wheels."""
    apt = root / "apt"
    for directory in ("lists/partial", "archives/partial"):
        (apt / directory).mkdir(parents=True, exist_ok=True)
    (apt / "status").touch()
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::State::Lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "Dir::Cache::archives": apt / "archives",
    }
    options = [f"-o{key}={value}" for key, value in settings.items()]
    run_program("apt-get", *options, "update")
    run_program(
        "apt-get",
        *options,
        "install",
        "-y",
        "--download-only",
        "--no-install-recommends",
        *(f"python3-{name}" for name in DEBIAN_LIBRARIES),
        "libstdc++6",
    )
    for package in (apt / "archives").glob("*.deb"):
        run_program("dpkg", "-x", package, root)
    machine = ARCHITECTURES[architecture][0]
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 37)]
    pip = (
        REPOSITORY / ".venv-uv/bin/pip",
        "install",
        "-q",
        "--target",
        root / "site",
        "--python-version=3.11",
        "--only-binary=:all:",
        *platforms,
    )
    run_program(*pip, "--no-deps", "tflite-runtime==2.14.0", *list_pure_requirements())
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(CPUINFO)


def check_architecture(work_directory, architecture):
    root = work_directory / architecture
    machine, triplet = ARCHITECTURES[architecture]
    if not (root / "proc").exists():
        build_sysroot(root, architecture)
    packages = [REPOSITORY / name for name in ("core", "export", "edge")]
    libraries = ":".join(f"{root}/usr/lib/{triplet}/{name}" for name in ("blas", "lapack"))
    environment = os.environ | {
        "PYTHONPATH": ":".join(map(str, [*packages, root / "site"])),
        "PYTHONPYCACHEPREFIX": str(root / "pyc"),
    }
    python = [
        f"qemu-{machine.removesuffix('v7l')}-static",
        "-L",
        str(root),
        "-E",
        f"LD_LIBRARY_PATH={libraries}",
        f"{root}/usr/bin/python3.11",
    ]

    def run_on_arm(*arguments):
        return subprocess.check_output([*python, *map(str, arguments)], env=environment, text=True)

    check_fixes(work_directory, run_on_arm)
    state = Path(tempfile.mkdtemp(dir=work_directory))
    check_training(work_directory, state, run_on_arm)
    check_adaptation(work_directory, run_on_arm)
    check_rounds(work_directory, state, run_on_arm, python, environment)


def check_fixes(work_directory, run_on_arm):
    probe = (
        "import platform, numpy, fedloc_edge as e; print(platform.machine(), "
        f"numpy.__version__, e.Localizer.load('{work_directory}/seed.tflite').backend)"
    )
    description = run_on_arm("-c", probe).strip()
    print(description, flush=True)
    assert description.endswith("tflite_runtime")
    locate = (
        "locate",
        "--model",
        work_directory / "seed.tflite",
        "--from",
        work_directory / "walk.csv",
    )
    arm_fixes = [
        json.loads(line) for line in run_on_arm("-m", "fedloc_edge", *locate, "--json").splitlines()
    ]
    assert arm_fixes == [pytest.approx(fix, abs=0.01) for fix in run_json("edge-client", *locate)]
    print(f"{len(arm_fixes)} fixes agree within 1 cm.", flush=True)


def check_rounds(work_directory, state, run_on_arm, python, environment):
    port = find_free_port()
    with Processes(state) as processes:
        processes.start_mosquitto(port)
        run_on_arm(
            "-m",
            "fedloc_edge",
            "survey",
            "import",
            work_directory / "walk.csv",
            "--state",
            state / "pi",
        )
        broker = ("--broker", f"mqtt://127.0.0.1:{port}")
        processes.spawn(
            [*python, "-m", "fedloc_edge", "run", "--no-scan", "--state", state / "pi", *broker],
            env=environment,
        )
        run_cli(
            "coordinator",
            "serve",
            work_directory / "seed.tflite",
            "--state",
            state / "c",
            *broker,
            "--rounds",
            2,
            "--config",
            work_directory / "config.toml",
            timeout=240,
        )
    (status,) = run_json("coordinator", "status", "--state", state / "c")
    assert status["model_version"] == 3
    assert all(entry["round"] <= 1 for entry in status["ledger"] if entry["kind"] == "snapshot")
    assert read_model(state / "pi/model.tflite").digest == status["model_digest"]
    print(f"Two rounds end on {status['model_digest'][:16]}.", flush=True)


def check_training(work_directory, directory, run_on_arm):
    state = ("--state", directory / "standalone")
    run_cli("edge-client", "survey", "import", work_directory / "small.csv", *state)
    run_cli("edge-client", "train", *state, "-o", directory / "host.tflite")
    run_on_arm("-m", "fedloc_edge", "train", *state, "-o", directory / "arm.tflite")
    test = read_survey(work_directory / "small-test.csv")
    host_error_m = measure_error_m(read_model(directory / "host.tflite"), test)
    arm_error_m = measure_error_m(read_model(directory / "arm.tflite"), test)
    print(f"Mean error: {arm_error_m:.2f} m trained on ARM, {host_error_m:.2f} m on the host.")
    assert arm_error_m < 1.1 * host_error_m


def check_adaptation(work_directory, run_on_arm):
    ap_counts = run_on_arm(
        "-c", ADAPTATION_SCRIPT, work_directory / "seed.tflite", work_directory / "unlabelled.jsonl"
    ).split()
    print(f"Adaptation takes the model from {ap_counts[0]} to {ap_counts[1]} APs.", flush=True)
    assert int(ap_counts[1]) > int(ap_counts[0])


def main(work_directory):
    work_directory.mkdir(parents=True, exist_ok=True)
    synthetic_site = SyntheticSite()
    rng = np.random.default_rng(0)
    write_model(
        work_directory / "seed.tflite",
        train_small_model(
            synthetic_site.generate_survey(rng, 30, 2, levels=synthetic_site.floors[:3])
        ),
    )
    write_survey(work_directory / "walk.csv", synthetic_site.generate_survey(rng, 30, 1))
    unlabelled = synthetic_site.replace_aps(
        synthetic_site.generate_walk(rng, 100, Radio(), synthetic_site.floors[:3]), 1 / 3
    )
    write_survey(work_directory / "unlabelled.jsonl", unlabelled.without_labels())
    small = SyntheticSite(buildings=1, floors=1, rooms=(3, 2), aps_per_floor=6)
    write_survey(work_directory / "small.csv", small.generate_survey(rng, 30, 2))
    write_survey(work_directory / "small-test.csv", small.generate_survey(rng, 100, 1))
    (work_directory / "config.toml").write_text("[federation]\nlocal_steps = 2\ndeadline_s = 600\n")
    for architecture in sys.argv[2:] or ARCHITECTURES:
        check_architecture(work_directory, architecture)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
