"""A fleet on a loopback Mosquitto that runs the configuration written by `coordinator init`."""

from fedloc.federation.topics import Topics
from fedloc.mqtt.connection import MqttConnection
from fedloc_coordinator.pki.fleet_pki import FleetPki
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_edge.storage.state_directory import StateDirectory
from support import run_cli, wait_until

TOPICS = Topics("clinic")


class SecuredFleet:
    """The coordinator's state is in `directory`/c, and each device's in `directory`/NAME."""

    def __init__(self, processes, directory):
        self.directory = directory
        self.state_directory = directory / "c"
        self._processes = processes
        self.start_broker()

    @property
    def state_option(self):
        return "--state", self.state_directory

    def start_broker(self):
        self.port = find_free_port()
        run_cli(
            "coordinator", "init", *self.state_option, "--port", self.port, "--site-id", "clinic"
        )
        config_path = self.state_directory / "broker/mosquitto.conf"
        self.mosquitto = self._processes.start_mosquitto(self.port, config_path)

    def run_and_wait_for_reload(self, *arguments):
        """Run a `coordinator` command that signals the broker, and wait until it has reloaded."""
        reload_count = self.mosquitto.output.count("Reloading")
        run_cli("coordinator", *arguments, *self.state_option)
        wait_until(lambda: self.mosquitto.output.count("Reloading") > reload_count)

    def join_device(self, name, *options, directory_name=None):
        """Enrol and join `name`. Return the Broker with its credential."""
        enrolment_path = self.directory / f"{name}.fedloc"
        device_directory = self.directory / (directory_name or name)
        self.run_and_wait_for_reload("enroll", name, "-o", enrolment_path, *options)
        run_cli("edge-client", "join", enrolment_path, "--state", device_directory)
        return StateDirectory(device_directory).get_broker(None, False)

    def start_device(self, name, *options):
        state_option = ("--state", self.directory / name)
        return self._processes.start("edge-client", "run", "--no-scan", *state_option, *options)

    def get_coordinator_broker(self):
        return FleetPki(self.state_directory).get_broker(f"mqtts://localhost:{self.port}", False)


def can_connect(broker):
    with MqttConnection(broker, ["#"], quiet=True) as connection:
        wait_until(lambda: connection.has_connected or connection.failure)
        return connection.has_connected
