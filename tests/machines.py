"""Simulated machines to install fedloc on, in Linux namespaces that leave the host unchanged.

Each has its own /etc, /var, /home and processes. They share one network that has only loopback.
`iw` and `systemctl` are fakes from tests/fakes. Everything else is real.
"""

import os
import re
import shlex
import stat
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOME = "/home/operator"
_USER = "operator1"
_UID = 4321
_PATH = "/usr/local/bin:/usr/bin:/bin"


def read_code_blocks(page, heading, language="sh"):
    """Return the code blocks under `heading` in `page` of the docs."""
    sections = re.split(r"^#+ (?=[A-Z\d])", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    code_blocks = re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert code_blocks, heading
    return code_blocks


def read_commands(page, heading):
    return [line for block in read_code_blocks(page, heading) for line in block.splitlines()]


def _build_boot_script():
    """Return the shell script that sets up a machine's namespaces, and then runs as its PID 1.

    Python and the checkout may be under a directory that other users cannot enter. The script
    replaces such a directory with one that contains only them.
    """
    prefixes = (Path(sys.base_prefix), Path(sys.prefix), ROOT)
    required_paths = sorted({*prefixes, *(prefix.resolve() for prefix in prefixes)})
    required_paths = [path for path in required_paths if path != Path("/usr")]
    private_directories = {
        parent
        for path in required_paths
        for parent in path.parents
        if not parent.stat().st_mode & stat.S_IXOTH
    }
    lines = ["mount -t tmpfs none /mnt", "mount -t tmpfs none /run"]
    for index, path in enumerate(required_paths):
        lines.append(f"mount -m --bind {shlex.quote(str(path))} /mnt/required{index}")
    for name in ("etc", "var", "home", "usr/local/bin"):
        layers = f"lowerdir=/{name},upperdir=/mnt/{name}/upper,workdir=/mnt/{name}/work"
        lines.append(f"mkdir -p /mnt/{name}/upper /mnt/{name}/work")
        lines.append(f"mount -t overlay none -o {layers} /{name}")
    lines += [
        f"mount -m -t tmpfs -o mode=755 none {shlex.quote(str(path))}"
        for path in sorted(private_directories)
    ]
    for index, path in enumerate(required_paths):
        lines.append(f"mount -m --bind /mnt/required{index} {shlex.quote(str(path))}")
        lines.append(f"mount -o remount,bind,ro {shlex.quote(str(path))}")
    scripts = (Path(sys.executable).parent / name for name in ("edge-client", "coordinator"))
    return "\n".join(
        [
            *lines,
            f"ln -sf {shlex.join(map(str, scripts))} /usr/local/bin",
            f"ln -sf {shlex.quote(sys.executable)} /usr/local/bin/python",
            f"install {shlex.quote(str(ROOT))}/tests/fakes/* /usr/local/bin",
            "mkdir -p /etc/systemd/system",
            "echo '127.0.0.1 localhost server.example' > /etc/hosts",
            f"useradd --uid {_UID} --create-home --home-dir {HOME} {_USER}",
            "echo 0 > /run/position_m",
            "ip link set lo up",
            "echo ready",
            "exec env --ignore-signal=CHLD cat",  # when PID 1 exits, the others are killed
        ]
    )


class Machine:
    def __init__(self, neighbour=None):
        network = ["nsenter", "-t", str(neighbour.pid), "-n"] if neighbour else ["unshare", "-n"]
        self._init = subprocess.Popen(
            [*network, "unshare", "-mpf", "--mount-proc", "sh", "-ec", _build_boot_script()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            umask=0o022,
        )
        assert self._init.stdout.readline() == b"ready\n"
        self.pid = self._init.pid

    def get_path(self, name):
        """Return the host's path to the machine's file `name`, which is relative to `HOME`."""
        return Path(f"/proc/{self.pid}/root") / Path(HOME, name).relative_to("/")

    def write_file(self, name, content):
        self.get_path(name).write_bytes(content)
        os.chown(self.get_path(name), _UID, _UID)

    def build_command(self, line, user=_USER):
        """Return the arguments that run the shell `line` as `user`, or as root after "sudo"."""
        environment = [f"PATH={_PATH}", f"HOME={HOME}", "LANG=C.UTF-8"]
        switch_user = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"]
        if line.startswith("sudo "):
            environment = [f"PATH={_PATH}:/usr/sbin", f"SUDO_USER={_USER}", f"SUDO_UID={_UID}"]
            line = line.removeprefix("sudo ")
            switch_user = []
        namespaces = [
            "-t",
            str(self.pid),
            "-m",
            "-n",
            f"--pid=/proc/{self.pid}/ns/pid_for_children",
        ]
        return [
            "nsenter",
            *namespaces,
            "env",
            "-iC",
            HOME,
            *environment,
            *switch_user,
            "sh",
            "-c",
            line,
        ]

    def run(self, line, ok=True, user=_USER):
        """Run `line` and return its stdout and stderr. If `ok` is None, accept any exit code."""
        result = subprocess.run(
            self.build_command(line, user), input="", capture_output=True, text=True, timeout=300
        )
        output = result.stdout + result.stderr
        assert "Traceback" not in output, output + self.journal
        assert ok in (None, result.returncode == 0), output + self.journal
        return output

    def set_position(self, position_m):
        self.get_path("/run/position_m").write_text(str(position_m))

    @property
    def journal(self):
        return "".join(path.read_text() for path in self.get_path("/run").glob("*.journal"))

    def close(self):
        journal = self.journal
        print(journal)  # shown if the test has failed
        self._init.communicate()
        assert "Traceback" not in journal, journal
