"""A simulated tag: fedloc_tag.c, on a platform implemented with Python, TFLM and `cryptography`."""

import ctypes
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint32, c_void_p
from dataclasses import dataclass, field
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from fedloc.errors import FedlocError
from fedloc.model.fix import Fix
from fedloc.model.tracking import DEFAULT_INTERVAL_S
from fedloc.surveys.scan import Scan
from fedloc_firmware.c_library import CModel
from fedloc_firmware.flash import SLOT_COUNT, Flash
from fedloc_firmware.interpreter import Interpreter
from fedloc_firmware.virtual_board import READING_BYTES, VirtualBoard

_SHA256_BYTES = 32
_SCAN_FAILED = -1
_PLATFORM_FIELD_TYPES: dict[str, Any] = {
    "site": c_char_p,
    "device": c_char_p,
    "interval_ms": c_uint32,
    "now_ms": CFUNCTYPE(c_uint32),
    "scan": CFUNCTYPE(c_int, c_void_p, c_int),
    "located": CFUNCTYPE(None, c_char_p),
    "load": CFUNCTYPE(c_void_p, POINTER(CModel)),
    "invoke": CFUNCTYPE(c_int, POINTER(c_void_p)),
    "slots": c_void_p * SLOT_COUNT,
    "slot_bytes": c_uint32,
    "erase": CFUNCTYPE(c_int, c_int, c_uint32),
    "write": CFUNCTYPE(c_int, c_int, c_uint32, c_void_p, c_uint32),
    "publish": CFUNCTYPE(c_int, c_char_p, c_char_p),
    "subscribe": CFUNCTYPE(c_int, c_char_p, c_int),
    "sha256": CFUNCTYPE(c_int, c_void_p, c_uint32, c_void_p),
    "verify": CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint32),
}


class _CPlatform(ctypes.Structure):
    """`fedloc_platform` of fedloc_tag.h."""

    _fields_ = tuple(_PLATFORM_FIELD_TYPES.items())


@dataclass(frozen=True)
class TagIdentity:
    site_id: str = ""
    device_id: str = ""
    authority_pem: str = ""
    """The fleet's CA certificate. Without one, the tag rejects every release."""
    publish_fixes: bool = True


@dataclass
class TagActions:
    """The I/O that the C code requested during one call.

    Callbacks only record it, because an exception cannot propagate through C.
    """

    fixes: list[Fix] = field(default_factory=list)
    publications: list[tuple[str, bytes]] = field(default_factory=list)
    """Topic and payload."""
    subscriptions: list[tuple[str, bool]] = field(default_factory=list)
    """Topic, and True to subscribe or False to unsubscribe."""


class VirtualTag:
    def __init__(
        self,
        board: VirtualBoard,
        flash: Flash,
        identity: TagIdentity,
        clock_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._board = board
        self._library = board.library
        self._flash = flash
        self._clock_s = clock_s
        self._authority = None
        if identity.authority_pem:
            self._authority = x509.load_pem_x509_certificate(identity.authority_pem.encode())
        self._readings: bytes | None = None
        self._actions = TagActions()
        self._platform = self._build_platform(identity)
        tag_bytes = ctypes.c_size_t.in_dll(self._library, "sim_tag_bytes").value
        self._c_tag = ctypes.create_string_buffer(tag_bytes)
        self._library.fedloc_tag_start(
            self._c_tag,
            ctypes.byref(self._platform),
            c_void_p(board.blob.ctypes.data),
            ctypes.c_size_t(len(board.blob)),
        )

    @property
    def rejected_serial(self) -> int:
        """The serial of the last release that did not fit or did not load, or 0."""
        return int(self._library.sim_get_rejected_serial(self._c_tag))

    def poll(self, scan: Scan | None) -> TagActions:
        """Run one iteration of the tag's main loop. `scan` is None for a failed scan."""
        self._readings = self._board.pack_readings(scan) if scan else None
        self._library.fedloc_tag_poll(self._c_tag)
        return self._take_actions()

    def handle_connect(self) -> TagActions:
        self._library.fedloc_tag_connected(self._c_tag)
        return self._take_actions()

    def handle_message(self, topic: str, payload: bytes) -> TagActions:
        self._library.fedloc_tag_receive(
            self._c_tag, topic.encode(), payload, ctypes.c_size_t(len(payload))
        )
        return self._take_actions()

    def _take_actions(self) -> TagActions:
        actions = self._actions
        self._actions = TagActions()
        return actions

    def _build_platform(self, identity: TagIdentity) -> _CPlatform:
        callbacks = {
            "now_ms": self._get_time_ms,
            "scan": self._copy_readings,
            "located": self._record_fix,
            "load": self._load_model,
            "invoke": self._invoke_model,
            "erase": self._erase_sector,
            "write": self._write_flash,
            "publish": self._record_publication,
            "subscribe": self._record_subscription,
            "sha256": self._compute_sha256,
            "verify": self._verify_signature,
        }
        if not identity.publish_fixes:
            del callbacks["publish"]  # leaves the function pointer NULL
        return _CPlatform(
            site=identity.site_id.encode(),
            device=identity.device_id.encode(),
            slots=(c_void_p * SLOT_COUNT)(*(slot.ctypes.data for slot in self._flash.slots)),
            slot_bytes=self._flash.slot_bytes,
            **{name: _PLATFORM_FIELD_TYPES[name](method) for name, method in callbacks.items()},
        )

    # The callbacks of `fedloc_platform`. Those that return a bool return True on success.

    def _get_time_ms(self) -> int:
        return round(1000 * self._clock_s()) % 2**32

    def _copy_readings(self, address: int, max_count: int) -> int:
        if self._readings is None:
            return _SCAN_FAILED
        reading_count = min(len(self._readings) // READING_BYTES, max_count)
        ctypes.memmove(address, self._readings, READING_BYTES * reading_count)
        return reading_count

    def _record_fix(self, fix_json: bytes) -> None:
        self._actions.fixes.append(Fix(**json.loads(fix_json.decode(errors="replace"))))

    def _load_model(self, model_pointer: Any) -> int | None:
        """Return the address of the interpreter's input, or None if the model does not load."""
        model = model_pointer.contents
        if model.arena_bytes > self._board.profile.ram_bytes:
            return None
        try:
            self._interpreter = Interpreter(model)
        except FedlocError:
            return None
        return int(self._interpreter.input.ctypes.data)

    def _invoke_model(self, output_addresses: Any) -> bool:
        for index, address in enumerate(self._interpreter.invoke()):
            output_addresses[index] = address
        return True

    def _erase_sector(self, slot: int, offset: int) -> bool:
        self._flash.erase_sector(slot, offset)
        return True

    def _write_flash(self, slot: int, offset: int, address: int, size_bytes: int) -> bool:
        self._flash.write_bytes(slot, offset, ctypes.string_at(address, size_bytes))
        return True

    def _record_publication(self, topic: bytes, payload: bytes) -> bool:
        self._actions.publications.append((topic.decode(), payload))
        return True

    def _record_subscription(self, topic: bytes, is_subscribed: int) -> bool:
        self._actions.subscriptions.append((topic.decode(), bool(is_subscribed)))
        return True

    def _compute_sha256(self, address: int, size_bytes: int, digest_address: int) -> bool:
        digest = hashlib.sha256(ctypes.string_at(address, size_bytes)).digest()
        ctypes.memmove(digest_address, digest, _SHA256_BYTES)
        return True

    def _verify_signature(
        self, digest_address: int, signature_address: int, signature_bytes: int
    ) -> bool:
        if self._authority is None:
            return False
        public_key: Any = self._authority.public_key()
        try:
            public_key.verify(
                ctypes.string_at(signature_address, signature_bytes),
                ctypes.string_at(digest_address, _SHA256_BYTES),
                ec.ECDSA(utils.Prehashed(hashes.SHA256())),
            )
        except InvalidSignature:
            return False
        return True


def track_scans(board: VirtualBoard, flash: Flash, scans: Iterable[Scan]) -> Iterator[Fix]:
    """Yield the tracked fixes of a tag whose clock follows the timestamps of `scans`."""
    now_s = 0.0
    tag = VirtualTag(board, flash, TagIdentity(), lambda: now_s)
    for scan in scans:
        now_s = now_s + DEFAULT_INTERVAL_S if math.isnan(scan.time_s) else scan.time_s
        yield from tag.poll(scan).fixes
