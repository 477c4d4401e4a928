"""Options that several commands share. A flag beats the environment, which beats the config
file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fedloc.cli.options import PATH_TYPE, F, columns_option
from fedloc.errors import FedlocError
from fedloc_edge.storage.locations import StateLayout, get_default_state_directory


def setting_option(flag: str, **attributes: Any) -> Callable[[F], F]:
    """An option that can also come from FEDLOC_<NAME> or the config file."""
    variable = "FEDLOC_" + flag.strip("-").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, **attributes)


def _read_config(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Load option defaults. The file from --config overrides the state directory's."""
    is_config_option = option.name == "config"
    if (
        path
        and not is_config_option
        and os.path.isdir(path)
        and not os.access(path, os.R_OK | os.X_OK)
    ):
        raise FedlocError(f"{path} belongs to another user. Run this with sudo.")
    file = path if is_config_option or path is None else StateLayout(path).config_path
    if file and (is_config_option or (context.default_map is None and file.is_file())):
        from fedloc.storage.serialization import to_dict
        from fedloc.storage.settings import load_settings
        from fedloc_edge.cli.config import DeviceConfig

        settings = to_dict(load_settings(DeviceConfig(), file))
        context.default_map = {
            key: str(value) for key, value in settings.items() if value is not None
        }
    return path


def state_option(command: F) -> F:
    command = setting_option(
        "--config", type=PATH_TYPE, is_eager=True, expose_value=False, callback=_read_config,
        help="Settings in TOML.  [default: config.toml in the state directory]",
    )(command)  # fmt: skip
    return setting_option(
        "--state", type=PATH_TYPE, metavar="DIR", is_eager=True, callback=_read_config,
        default=get_default_state_directory,
        help="The device's state directory.  [default: from 'setup', or ~/.local/state/fedloc]",
    )(command)  # fmt: skip


def radio_options(command: F) -> F:
    command = setting_option("--interface", help="The WiFi interface.  [default: detected]")(
        command
    )
    tools = click.Choice(["auto", "iw", "nmcli", "iwlist", "termux"])
    return setting_option("--scanner", type=tools, default="auto", help="The tool to scan with.")(
        command
    )


def source_options(command: F) -> F:
    text = "Replay a survey file or captured scanner output in place of the radio."
    command = columns_option(radio_options(command))
    return click.option("--from", "replay", type=PATH_TYPE, metavar="FILE", help=text)(command)


def broker_options(command: F) -> F:
    command = setting_option(
        "--allow-plain", is_flag=True, help="Allow MQTT without TLS beyond this machine."
    )(command)
    return setting_option(
        "--broker",
        metavar="URL",
        help="mqtt[s]://HOST:PORT  [default: the enrolment's, or this machine]",
    )(command)


site_option: Callable[[Any], Any] = setting_option(
    "--site",
    type=PATH_TYPE,
    help="A site file for the page and for training.  [default: the coordinator's]",
)
interval_option: Callable[[Any], Any] = setting_option(
    "--interval",
    type=click.FloatRange(0, 86_400),
    help="Seconds between scans.  [default: 5, or 0 with --from; 3 for 'page']",
)


def resolve_interval_s(interval: float | None, replay: Path | None) -> float:
    if interval is not None:
        return interval
    return 0.0 if replay else 5.0
