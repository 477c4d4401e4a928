"""The `home-assistant` command, which a device and a coordinator both have."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fedloc.errors import FedlocError, InvalidDataError


def build_home_assistant_command(state_option: Callable[[Any], Any]) -> click.Command:
    @click.command("home-assistant")
    @click.argument("url", required=False)
    @click.option(
        "--username",
        default="",
        help="Its password is asked for, or taken from FEDLOC_MQTT_PASSWORD.",
    )
    @click.option("--allow-plain", is_flag=True, help="Allow MQTT without TLS beyond this machine.")
    @click.option(
        "--discovery-prefix",
        metavar="PREFIX",
        help="As in Home Assistant's MQTT options.  [default: homeassistant]",
    )
    @click.option("--off", is_flag=True, help="Stop, and forget the password.")
    @state_option
    def command(
        url: str | None,
        username: str,
        allow_plain: bool,
        discovery_prefix: str | None,
        off: bool,
        state: Path,
    ) -> None:
        """Send rooms and floors to Home Assistant's own broker, such as mqtt://homeassistant.local."""
        from fedloc.home_assistant.settings import FILE_NAME

        if (off and url) or not (off or url):
            raise click.UsageError("Give the broker's URL, or --off.")
        if "@" in (url or ""):
            raise click.UsageError("Give the user with --username. The password is then asked for.")
        if not state.is_dir():
            raise FedlocError(
                f"There is no state directory {state}. Set fedloc up first, or check --state."
            )
        if url:
            _enable_forwarding(state, url, username, allow_plain, discovery_prefix)
        else:
            (state / FILE_NAME).unlink(missing_ok=True)

    return command


def _enable_forwarding(
    state_directory: Path, url: str, username: str, allow_plain: bool, discovery_prefix: str | None
) -> None:
    from fedloc.addresses import is_loopback
    from fedloc.home_assistant.settings import HomeAssistantSettings
    from fedloc.mqtt.broker import Broker
    from fedloc.storage.files import is_service_running

    broker = Broker.parse(url, allow_plain=True)
    if not (broker.tls or allow_plain or is_loopback(broker.host)):
        raise FedlocError(
            f"{url} is plain MQTT, so others on the network could read the password and the "
            "rooms. Use mqtts:// if that broker has TLS, or pass --allow-plain."
        )
    settings = HomeAssistantSettings(url=url, allow_plain=allow_plain, username=username)
    if discovery_prefix is not None:
        try:
            settings = replace(settings, discovery_prefix=discovery_prefix)
        except InvalidDataError as error:
            raise click.BadParameter(str(error), param_hint="--discovery-prefix") from error
    if username:
        password = os.environ.get("FEDLOC_MQTT_PASSWORD")
        password = password or click.prompt("Password", hide_input=True, err=True)
        settings = replace(settings, password=password)
    settings.verify_and_save(state_directory)
    is_running = is_service_running(state_directory)
    effect = "now sends to it" if is_running else "will send to it once it runs"
    click.echo(f"The broker accepted the login. The service {effect}.", err=True)
