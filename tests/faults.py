"""Fault injection for simulated devices."""

from dataclasses import replace

import numpy as np

from fedloc.federation import codec
from fedloc.federation.coverage import decode_coverage, encode_coverage
from fedloc.federation.uplink import Update

TAMPERINGS = ("nan", "scaled", "flipped", "inflated")
MISLABELLINGS = ("random places", "shifted", "next floor")


def tamper_update(payload, metadata, kind):
    update = Update.unpack(payload)
    coverage = decode_coverage(update.coverage, update.weight, metadata.group_count)
    values = codec.decode(update.changes, len(metadata.get_weight_indexes(coverage != 0)))
    if kind == "nan":
        # Bytes 9 to 13 of a quantized code hold the value of level 1.
        changes = update.changes[:9] + np.float32(np.nan).tobytes() + update.changes[13:]
        return replace(update, changes=changes).pack()
    if kind == "inflated":
        update = replace(
            update, weight=100 * update.weight, coverage=encode_coverage(100 * coverage, 60_000)
        )
    factor = {"scaled": 100, "flipped": -1, "inflated": 1}[kind]
    budget_bytes = len(payload) - len(replace(update, changes=b"").pack())
    return replace(update, changes=codec.encode(values * np.float32(factor), budget_bytes)).pack()


def build_tampering_transport(devices, kind, current_metadata):
    def transmit(message):
        *_, device, message_kind = message.topic.split("/")
        if message_kind != "update" or device not in devices:
            return [message]
        return [replace(message, payload=tamper_update(message.payload, current_metadata(), kind))]

    return transmit


def mislabel_survey(survey, site, kind):
    if kind == "shifted":
        return replace(survey, xy=survey.xy + 20)
    if kind == "next floor":
        floors = np.unique(site.floor)
        return replace(survey, floor=np.roll(floors, -1)[np.searchsorted(floors, survey.floor)])
    indexes = np.random.default_rng(0).integers(len(site), size=len(survey))
    return replace(
        survey, xy=site.xy[indexes], floor=site.floor[indexes], building=site.building[indexes]
    )
