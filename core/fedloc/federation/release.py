"""Publishes a model for tags or phones as retained messages: chunks, then a signed manifest.

A client subscribes to one chunk topic after another, so it sends the coordinator no request.
"""

import hashlib
import struct

from fedloc.federation.downlink import Sign, build_signed_bytes
from fedloc.federation.topics import Topics
from fedloc.mqtt.message import Publish

CHUNK_BYTES = {"board": 2048, "phone": 65_536}
_MANIFEST = struct.Struct("<4sIIII32s")  # magic, serial, version, size, chunk size, digest


def build_release_messages(
    topics: Topics,
    target: str,
    content: bytes,
    version: int,
    serial: int,
    sign: Sign,
) -> list[Publish]:
    """Return the messages that release the model file `content` to `target`, "board" or "phone".

    `serial` must increase with each release, so that an old release cannot be replayed as new.
    """
    digest = hashlib.sha256(content).digest()
    chunk_bytes = CHUNK_BYTES[target]
    messages = []
    for index, start in enumerate(range(0, len(content), chunk_bytes)):
        payload = digest[:4] + content[start : start + chunk_bytes]
        messages.append(Publish(topics.get_release_topic(target, index), payload, retain=True))
    manifest_topic = topics.get_release_topic(target, "manifest")
    manifest = _MANIFEST.pack(b"FLM2", serial, version, len(content), chunk_bytes, digest)
    signature = sign(build_signed_bytes(manifest_topic, manifest))
    messages.append(Publish(manifest_topic, manifest + signature, retain=True))
    return messages
