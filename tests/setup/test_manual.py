"""The commands of the tutorial and how-tos, read from the docs and run on simulated machines."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from machines import ROOT, Machine, read_code_blocks, read_commands
from support import MOSQUITTO, wait_until

TUTORIAL = "tutorial.md"
FLEET = "how-to/fleet.md"
ROOM_POSITIONS_M = {"Kitchen": 2, "Study": 17, "Attic": 32}


@pytest.fixture
def new_machine():
    probe = "unshare -mnpf --mount-proc sh -c 'mount -t tmpfs none /mnt && command -v ip'"
    if os.geteuid() or subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("this needs root, namespaces and iproute2")
    if not MOSQUITTO:
        pytest.skip("mosquitto is not installed")
    machines = []

    def start_machine():
        machines.append(Machine(machines[0] if machines else None))
        return machines[-1]

    yield start_machine
    for machine in machines:
        machine.close()


class Phone:
    """Sends the API requests that the device page's script would send."""

    def __init__(self, pi, output):
        self._pi = pi
        self._port, self._token = re.search(r"https://\S+:(\d+)/\?token=(\S+)", output).groups()

    def request_api(self, path, body=None):
        arguments = [
            "curl",
            "-skf",
            f"https://127.0.0.1:{self._port}/api/{path}?token={self._token}",
        ]
        if body is not None:
            arguments += ["--json", json.dumps(body)]
        return json.loads(self._pi.run(shlex.join(arguments)))

    def survey_rooms(self, *rooms):
        for room in rooms:
            for offset_m in (-2, 0, 2):
                self._pi.set_position(ROOM_POSITIONS_M[room] + offset_m)
                self.request_api("survey", {"room": room, "count": 5})
                wait_until(lambda: not self.request_api("live")["recording"])

    def train_model(self):
        self.request_api("train", {})
        wait_until(lambda: self.request_api("live")["training"]["percent"] is None, 600)
        training = self.request_api("live")["training"]
        assert not training["failed"], training

    def get_room(self):
        return (self.request_api("live")["fix"] or {}).get("room")


def locate_room(pi):
    output = pi.run("edge-client locate --json", ok=None)
    return json.loads(output)["room"] if output.startswith("{") else None


def test_standalone_tutorial(new_machine):
    pi = new_machine()
    assert "CAP_NET_ADMIN" in pi.run("edge-client scan --scanner iw", ok=False)
    (setup,) = read_commands(TUTORIAL, "2. Set up")
    output = pi.run(setup)
    assert "iw detects 8 access points" in output
    assert "█" in output
    assert "fail" not in output
    phone = Phone(pi, output)
    phone.survey_rooms(*ROOM_POSITIONS_M)
    phone.train_model()
    wait_until(lambda: phone.get_room() == "Attic")

    pi.set_position(ROOM_POSITIONS_M["Study"])
    locate_output, list_output, train_output, link_output, status_output = map(
        pi.run, read_commands(TUTORIAL, "5. Use the command line")
    )
    assert locate_output.startswith("Study")
    assert "Kitchen" in list_output
    assert "These rooms need more scans" in train_output
    assert Phone(pi, link_output).get_room()
    assert re.search(r"\d+ \w+ scans from \d+ areas", status_output)

    pi.write_file(
        "site.toml", read_code_blocks(TUTORIAL, "6. Add a floor plan", "toml")[0].encode()
    )
    pi.write_file("floor2.png", (ROOT / "docs/images/paper.png").read_bytes())
    pi.run(*read_commands(TUTORIAL, "6. Add a floor plan"))
    assert "Ward 3" in json.dumps(phone.request_api("site"))  # the phone's token is still valid
    assert locate_room(pi) == "Study"

    pi.run(*read_commands(TUTORIAL, "Remove it"))
    assert not [
        *pi.get_path("/etc").glob("fedloc*"),
        *pi.get_path("/etc/systemd/system").glob("fedloc*"),
    ]
    assert pi.get_path("/var/lib/fedloc/model.tflite").exists()
    pi.run("sudo edge-client setup --undo --purge", ok=False)  # there is no terminal to confirm on
    pi.run("sudo edge-client setup --undo --purge --yes")
    assert not pi.get_path("/var/lib/fedloc").exists()


def test_fleet_how_tos(new_machine, files):
    server = new_machine()
    first = new_machine()
    second = new_machine()
    server_commands = read_commands(FLEET, "Set up the server")
    (pi_command,) = read_commands(FLEET, "Set up each Pi")
    assert len(server_commands) == 3
    assert "https://" in [server.run(line) for line in server_commands][1]

    def join_fleet(pi, name, line, port):
        """The machines share one address, so each page needs its own port."""
        pi.write_file(f"{name}.fedloc", server.get_path(f"{name}.fedloc").read_bytes())
        page_option = "" if port == 8080 else f" --page 0.0.0.0:{port}"
        output = pi.run(line.replace("ward-3", name) + page_option)
        assert "mqtts://server.example:8883 has site" in output
        return Phone(pi, output)

    join_fleet(first, "ward-3", pi_command, 8080).survey_rooms(*ROOM_POSITIONS_M)
    join_fleet(second, "ward-4", pi_command, 8081)
    first.set_position(ROOM_POSITIONS_M["Attic"])
    second.set_position(ROOM_POSITIONS_M["Kitchen"])
    wait_until(lambda: (locate_room(first), locate_room(second)) == ("Attic", "Kitchen"))
    status, where = read_commands(FLEET, "Watch it")
    assert "ward-4" in server.run(status)
    wait_until(lambda: re.search("ward-3 +Attic.*ward-4 +Kitchen", server.run(where), re.DOTALL))

    # Replace the first Pi.
    page = "how-to/replace-pi.md"
    third = new_machine()
    first.run(*read_commands(page, "1. Save its surveys"))
    for line in read_commands(page, "2. Give its name to the new Pi"):
        server.run(line)
    third.write_file("surveys.jsonl.gz", first.get_path("surveys.jsonl.gz").read_bytes())
    setup, restore = read_commands(page, "3. Set the new Pi up")
    join_fleet(third, "ward-3", setup, 8082)
    assert "45 scans" in third.run(restore)
    third.set_position(ROOM_POSITIONS_M["Attic"])
    wait_until(lambda: locate_room(third) == "Attic")
    assert "revoked" in first.run("edge-client doctor", ok=False)
    first.run(*read_commands(page, "4. Wipe the old Pi"), ok=False)  # it requires confirmation

    # Replace the model, then uninstall the service.
    server.write_file("new.tflite", (files / "model.tflite").read_bytes())
    (replace_command,) = read_commands(FLEET, "Move to a newly trained model")
    assert "--replace-model" in server.run(replace_command.replace("--replace-model", ""), ok=False)
    wait_until(lambda: "is not running" not in server.run(status))
    server.run(replace_command)
    assert (
        "tflite"
        not in server.get_path("/etc/systemd/system/fedloc-coordinator.service").read_text()
    )
    wait_until(lambda: int(re.search(r"(\d+) APs", second.run("edge-client doctor", None))[1]) > 8)
    server.run("sudo coordinator unit --undo --state fleet")
    assert "is not running" in server.run(status)
    assert not server.run("ss -Htln sport = :8883")


def test_setup_validates_first_and_preserves_data(new_machine, files):
    pi = new_machine()
    neighbour = new_machine()
    pi.write_file("walk.csv", (files / "pi-0.csv").read_bytes())
    pi.run("edge-client survey import walk.csv")
    assert "sudo" in pi.run("edge-client setup", ok=False)
    assert "Copy the surveys" in pi.run("edge-client setup --dry-run")
    assert "not a valid enrolment" in pi.run("sudo edge-client setup walk.csv", ok=False)
    neighbour.run("sudo edge-client setup")  # binds the default port
    assert "with --page" in pi.run("sudo edge-client setup", ok=False)
    assert not pi.get_path("/var/lib/fedloc").exists()
    neighbour.run("sudo edge-client setup --undo")

    pi.run("sudo edge-client setup --user fedloc")
    assert "Run this with sudo" in pi.run("edge-client survey list", ok=False)
    assert "200" in pi.run("sudo edge-client survey list")
    pi.run("""sudo printf 'id = "custom"\\nno_scan = true\\n' > /var/lib/fedloc/config.toml""")
    pi.run("coordinator init --state fleet --host server.example")
    pi.run("sudo coordinator unit --install --state fleet")
    pi.run("coordinator enroll hall --state fleet")
    output = pi.run("sudo edge-client setup hall.fedloc")
    assert "1. Stop fedloc-edge" in output
    assert "now decides: id" in output
    wait_until(lambda: "Running as hall" in pi.journal)
    assert "replay" not in pi.journal
    assert pi.get_path("/var/lib/fedloc/config.toml").read_text() == "no_scan = true\n"
    pi.run("sudo edge-client setup --undo --purge --yes")
    pi.run("id fedloc", ok=False)


def test_unit_install_adds_and_removes_apparmor_rules(new_machine):
    server = new_machine()
    if not shutil.which("apparmor_parser", path="/usr/sbin:/sbin"):
        pytest.skip("apparmor is not installed")
    local_rules = server.get_path("/etc/apparmor.d/local/mosquitto")
    local_rules.write_text("/srv/passwords r,\n")
    server.get_path("/etc/apparmor.d/mosquitto").write_text(
        "profile mosquitto /usr/sbin/mosquitto {\n  include if exists <local/mosquitto>\n}\n"
    )
    state = "--state 'ward[3]*'"
    server.run(f"coordinator init {state}")

    server.run(f"sudo coordinator unit --install {state}")
    compiled = server.run("sudo /sbin/apparmor_parser -QK -D rule-exprs /etc/apparmor.d/mosquitto")
    assert r"/home/operator/ward\[3\]\*/broker/mosquitto\.pid" in compiled
    assert r"/home/operator/ward\[3\]\*/broker/[^/\x00]" in compiled
    assert "/srv/passwords" in compiled

    server.run(f"sudo coordinator unit --undo {state}")
    assert local_rules.read_text() == "/srv/passwords r,\n"


def test_serve_names_missing_apparmor_rule(new_machine):
    server = new_machine()
    server.get_path("/etc/apparmor.d").mkdir(exist_ok=True)
    server.get_path("/etc/apparmor.d/mosquitto").touch()
    server.run("coordinator init --state fleet")
    server.run("chmod 0 fleet/broker/broker.pem")  # the same EACCES as a denial by AppArmor
    output = server.run("coordinator serve --run-broker --state fleet", ok=False)
    assert "'sudo coordinator unit --install' adds the rule" in output


def test_container_commands(new_machine, processes):
    yaml = pytest.importorskip("yaml")
    server = new_machine()
    dockerfile_lines = (ROOT / "deploy/Dockerfile").read_text().splitlines()
    instructions = [line.split(" ", 1) for line in dockerfile_lines if line[:1].isupper()]
    last_arguments = dict(instructions)
    compose_file = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    service = compose_file["services"]["coordinator"]
    assert service["ports"] == [f"{port}:{port}" for port in last_arguments["EXPOSE"].split()]
    assert service["volumes"] == [f"state:{last_arguments['WORKDIR']}"]
    copied_paths = {
        name
        for kind, arguments in instructions
        if kind == "COPY"
        for name in arguments.split()[:-1]
    }
    assert all((ROOT / name).exists() for name in copied_paths)
    included_paths = re.findall(
        "^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.M
    )
    assert set(included_paths) == copied_paths

    server.run(f"sudo {last_arguments['RUN']}")
    entrypoint = (
        f"cd {last_arguments['WORKDIR']} && {shlex.join(json.loads(last_arguments['ENTRYPOINT']))} "
    )
    lines = read_commands("how-to/container.md", "Run the server in a container")
    init, *other_commands = (
        entrypoint + line.rpartition(" coordinator ")[2] for line in lines if "--state" in line
    )
    server.run(init, user=last_arguments["USER"])
    serve_command = entrypoint + shlex.join(json.loads(last_arguments["CMD"]))
    processes.spawn(server.build_command(serve_command, last_arguments["USER"]))
    wait_until(
        lambda: ":8443/?token=" in server.run(other_commands[0], None, last_arguments["USER"])
    )
    for line in other_commands[1:]:
        server.run(line, user=last_arguments["USER"])
    assert server.get_path(f"{last_arguments['WORKDIR']}/fleet.tar.gz").exists()
