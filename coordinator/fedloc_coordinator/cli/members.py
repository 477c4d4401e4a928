"""The commands that set a fleet up: `init`, `unit`, `enroll` and `revoke`."""

import shlex
from pathlib import Path

import click

from fedloc.cli.options import PATH_TYPE
from fedloc_coordinator.cli.options import site_option, state_option
from fedloc_coordinator.state_directory import CoordinatorDirectory


def _reload_broker(state_directory: Path) -> None:
    from fedloc_coordinator.pki.mosquitto import reload_config

    broker_directory = CoordinatorDirectory(state_directory.resolve()).broker
    if reload_config(broker_directory):
        print("The broker has been signalled to reload.")
    else:
        print(
            "No broker is running here; one that starts later needs nothing more. If yours is "
            f"on another machine, copy {broker_directory.path} to it and send it SIGHUP."
        )


@click.command()
@state_option
@click.option(
    "--host",
    "hosts",
    multiple=True,
    help="A name or address by which devices reach the broker.  [default: localhost]",
)
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8883]")
@click.option(
    "--listen", metavar="ADDRESS", help="[default: loopback for a loopback host, or else 0.0.0.0]"
)
@site_option
@click.option("--site-id", help="[default: the site file's, or the running fleet's, or random]")
def init(
    state: Path,
    hosts: tuple[str, ...],
    port: int | None,
    listen: str | None,
    site: Path | None,
    site_id: str | None,
) -> None:
    """Write a Mosquitto configuration with TLS, a private CA and ACLs.

    Run it again to renew the broker's certificate or to move the broker. Enrolments stay valid.
    """
    from fedloc.addresses import is_loopback
    from fedloc_coordinator.storage.initialization import initialize_fleet

    registry = initialize_fleet(state, hosts, port, listen, site, site_id)
    print(
        f"Site {registry.site_id} is set up for {registry.url}. Next:\n"
        f"  sudo coordinator unit --install --state {shlex.quote(str(state))}\n"
        f"  coordinator enroll NAME... --publish-fixes --state {shlex.quote(str(state))}"
    )
    if is_loopback(registry.hosts[0]):
        print("Only this machine can reach it. For other devices, run this again with --host NAME.")


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@state_option
@click.option(
    "-o",
    "--output",
    type=PATH_TYPE,
    help="A file, or a directory.  [default: NAME.fedloc, or NAME.pem for a reader]",
)
@click.option("--publish-fixes", is_flag=True, help="Let the console and readers see where it is.")
@click.option("--reader", is_flag=True, help="A credential that only reads published fixes.")
@click.option(
    "--renew",
    is_flag=True,
    help="A fresh certificate for an enrolled name. The old one stays valid.",
)
def enroll(
    names: tuple[str, ...],
    state: Path,
    output: Path | None,
    publish_fixes: bool,
    reader: bool,
    renew: bool,
) -> None:
    """Write the file with which each NAME joins the fleet."""
    from fedloc_coordinator.pki.enrolment_files import write_enrolments
    from fedloc_coordinator.pki.fleet_pki import FleetPki

    ca_path = CoordinatorDirectory(state).broker.ca_certificate
    paths = write_enrolments(
        FleetPki(state),
        names,
        "reader" if reader else "device",
        output or Path(),
        renew,
        publish_fixes,
    )
    for path in paths:
        instructions = (
            f"Use it as client certificate and key, with the CA {ca_path}."
            if reader
            else f"On the device: sudo edge-client setup {path.name}"
        )
        print(f"Wrote {path}, which is a secret. {instructions}")
    _reload_broker(state)


@click.command()
@click.argument("name")
@state_option
@click.option("--older", is_flag=True, help="Only the certificates from before its last renewal.")
def revoke(name: str, state: Path, older: bool) -> None:
    """Revoke the certificates of NAME, even while it is connected."""
    from fedloc_coordinator.pki.fleet_pki import FleetPki
    from fedloc_coordinator.pki.retained import clear_retained_messages

    FleetPki(state).revoke(name, older)
    print(f"Revoked {name}'s older certificates." if older else f"Revoked {name}.")
    _reload_broker(state)
    if not older:
        for warning in clear_retained_messages(state, name):
            click.echo(warning, err=True)


@click.command()
@click.argument("model", type=PATH_TYPE, required=False)
@state_option
@site_option
@click.option("--config", type=PATH_TYPE, help="The settings for 'serve'.")
@click.option(
    "--console", metavar="[HOST:]PORT", help="[default: 8443, wherever the broker listens]"
)
@click.option("--replace-model", is_flag=True, help="Move a running fleet to MODEL.")
@click.option("--install", is_flag=True, help="Install and start it, rather than print it.")
@click.option("--undo", is_flag=True, help="Stop it, and remove the unit. The state stays.")
def unit(
    model: Path | None,
    state: Path,
    site: Path | None,
    config: Path | None,
    console: str | None,
    replace_model: bool,
    install: bool,
    undo: bool,
) -> None:
    """Print a systemd unit that runs the coordinator, its console and its broker.

    With --install, the fleet starts from MODEL, or else from its devices' surveys.
    """
    from fedloc import systemd
    from fedloc_coordinator.service.systemd_unit import SystemdUnit, uninstall_unit
    from fedloc_coordinator.web.credentials import ConsoleCredentials
    from fedloc_export.model_file import read_model

    if model and not install:
        raise click.UsageError("A MODEL needs --install. Or give it once to 'coordinator serve'.")
    if replace_model and not model:
        raise click.UsageError("--replace-model needs a MODEL.")
    if install or undo:
        systemd.require_root()
    if undo:
        uninstall_unit()
        return
    systemd_unit = SystemdUnit(state, site, config, console)
    if not install:
        print(systemd_unit.render(), end="")
        return
    systemd_unit.install(read_model(model) if model else None, replace_model)
    credentials = ConsoleCredentials(state.resolve())
    print("The coordinator is running. Its console is at")
    print(credentials.format_link(systemd_unit.console_address))
    if explanation := credentials.explain_browser_warning(systemd_unit.console_address):
        print(explanation)
