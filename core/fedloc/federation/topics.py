"""MQTT topics. A device publishes only under its own id, so a broker's ACL can enforce identity."""

from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from fedloc.surveys.site import is_id

ANY_SITE_ROUND = "fedloc/+/round"
UplinkKind = Literal["hello", "fetch", "update", "report", "key"]
UPLINK_KINDS: tuple[UplinkKind, ...] = get_args(UplinkKind)
BatchKind = Literal["live", "backlog"]
FixKind = Literal["fix", BatchKind]
FIX_KINDS: tuple[FixKind, ...] = get_args(FixKind)
LOCATION_KINDS = ("fix", "place", "availability")
"""The device topics that a reader can subscribe to."""
DEFAULT_DISCOVERY_PREFIX = "homeassistant"
Kind = TypeVar("Kind", bound=str)


def parse_site_id(topic: str) -> str | None:
    """Return the site of a topic that matches ANY_SITE_ROUND, or None if it is not a valid id."""
    site_id = topic.split("/")[1]
    return site_id if is_id(site_id) else None


@dataclass(frozen=True)
class Topics:
    site_id: str

    @property
    def round(self) -> str:
        return f"fedloc/{self.site_id}/round"

    @property
    def uplinks(self) -> list[str]:
        return [self.get_device_topic("+", kind) for kind in UPLINK_KINDS]

    @property
    def fix_subscriptions(self) -> list[str]:
        return [self.get_device_topic("+", kind) for kind in FIX_KINDS]

    def get_release_topic(self, target: str, part: int | str) -> str:
        """`target` is "board" or "phone", and `part` is "manifest" or a chunk index."""
        return f"fedloc/{self.site_id}/models/{target}/{part}"

    def get_inbox_topic(self, device: str) -> str:
        return f"fedloc/{self.site_id}/inbox/{device}"

    def get_acknowledgement_topic(self, device: str) -> str:
        return f"fedloc/{self.site_id}/acks/{device}"

    def get_device_topic(self, device: str, kind: str) -> str:
        return f"fedloc/{self.site_id}/devices/{device}/{kind}"

    def parse_uplink(self, topic: str) -> tuple[str, UplinkKind] | None:
        """Return the device and the message kind, or None unless `topic` is this site's uplink."""
        return self._parse_device_topic(topic, UPLINK_KINDS)

    def parse_fix_topic(self, topic: str) -> tuple[str, FixKind] | None:
        """Return the device and the message kind, or None unless `topic` carries fixes."""
        return self._parse_device_topic(topic, FIX_KINDS)

    def _parse_device_topic(self, topic: str, kinds: tuple[Kind, ...]) -> tuple[str, Kind] | None:
        device = topic.rpartition("/")[0].rpartition("/")[2]
        if is_id(device):
            for kind in kinds:
                if topic == self.get_device_topic(device, kind):
                    return device, kind
        return None

    def list_location_topics(
        self, device: str, discovery_prefix: str = DEFAULT_DISCOVERY_PREFIX
    ) -> list[str]:
        """Return filters for the topics on which a broker may retain the location of `device`."""
        return [
            *(self.get_device_topic(device, kind) for kind in LOCATION_KINDS),
            self.get_discovery_topic(device, "+", "+", discovery_prefix),
        ]

    def get_discovery_topic(
        self,
        device: str,
        sensor: str,
        component: str = "sensor",
        prefix: str = DEFAULT_DISCOVERY_PREFIX,
    ) -> str:
        """Return Home Assistant's config topic. Dots are escaped so that node ids stay unique."""
        node = f"fedloc-{self.site_id}-{device}".replace("_", "__").replace(".", "_-")
        return f"{prefix}/{component}/{node}/{sensor}/config"
