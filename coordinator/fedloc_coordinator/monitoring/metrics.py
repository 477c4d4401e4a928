"""The fleet's Prometheus metrics. They give the time of each device's fix, but not its position."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedloc_coordinator.monitoring.status import FleetStatus
from fedloc_coordinator.tracking.history import FixDocument

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render_metrics(status: FleetStatus, last_fixes: Sequence[FixDocument], now_s: float) -> bytes:
    """Return the metrics in the text exposition format. Unknown values have no sample.

    `now_s` is the time on the history's clock.
    """
    registry = CollectorRegistry()
    registry.register(_FleetCollector(status, last_fixes, now_s))
    return generate_latest(registry)


class _FleetCollector(Collector):
    def __init__(
        self, status: FleetStatus, last_fixes: Sequence[FixDocument], now_s: float
    ) -> None:
        self._status = status
        self._last_fixes = last_fixes
        self._now_s = now_s

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._collect_fleet_gauges()
        yield from self._collect_device_gauges()

    def _collect_fleet_gauges(self) -> Iterator[GaugeMetricFamily]:
        status = self._status
        yield GaugeMetricFamily("fedloc_round", "The last round that was opened.", status.round)
        yield GaugeMetricFamily(
            "fedloc_model_version", "The published model's version.", status.model_version
        )
        yield GaugeMetricFamily(
            "fedloc_held_out_error_meters",
            "The mean error on held-out scans.",
            status.held_out_error_m,
        )
        yield GaugeMetricFamily("fedloc_alerts", "The number of alerts.", len(status.alerts))
        yield _build_labelled_gauge(
            "fedloc_alerts_by_kind",
            "The number of alerts of each kind.",
            "kind",
            Counter(alert.kind for alert in status.alerts),
        )
        yield _build_labelled_gauge(
            "fedloc_areas",
            "The number of areas in each state.",
            "state",
            Counter(area.state for area in status.areas),
        )

    def _collect_device_gauges(self) -> Iterator[GaugeMetricFamily]:
        devices = [device for device in self._status.devices if not device.revoked]
        yield _build_labelled_gauge(
            "fedloc_device_last_seen_seconds",
            "The age of the device's last message.",
            "device",
            {device.id: device.last_seen_s for device in devices},
        )
        yield _build_labelled_gauge(
            "fedloc_device_model_version",
            "The version of the device's model.",
            "device",
            {device.id: device.model_version for device in devices},
        )
        yield _build_labelled_gauge(
            "fedloc_device_budget_bits",
            "The device's budget in its last round.",
            "device",
            {device.id: device.budget_bits for device in devices},
        )
        yield _build_labelled_gauge(
            "fedloc_device_used_bits",
            "The bits that the device sent in its last round.",
            "device",
            {device.id: device.used_bits for device in devices},
        )
        fix_ages_s = {
            fix["device"]: round(max(self._now_s - fix["timestamp"], 0), 1)
            for fix in self._last_fixes
        }
        yield _build_labelled_gauge(
            "fedloc_device_fix_age_seconds",
            "The age of the device's last published fix.",
            "device",
            fix_ages_s,
        )


def _build_labelled_gauge(
    name: str, description: str, label_name: str, values: Mapping[str, float | None]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, description, labels=[label_name])
    for label_value, value in values.items():
        if value is not None:
            gauge.add_metric([label_value], value)
    return gauge
