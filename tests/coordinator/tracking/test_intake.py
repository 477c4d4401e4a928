"""Validation and scheduling of fix messages."""

import zlib

import pytest

from fedloc.federation.fix_messages import MAX_BATCH_FIXES, BatchEntry, FixBatch, encode_queued_fix
from fedloc.model.fix import Fix
from fedloc_coordinator.tracking.intake import UNDELIVERED_TIMEOUT_S, FixIntake, FixMessage

NOW_S = 1.8e9
FIX = Fix("ok", room="Lab")
ENTRY = BatchEntry("stream", 0, NOW_S - 60, FIX.as_dict())


def build_message(entries, kind="live", device="pi", sent_s=NOW_S):
    batch = FixBatch(request_id="request", sent_s=sent_s, entries=tuple(entries))
    return FixMessage(device, kind, batch.encode(), 0.0)


def build_write(*messages):
    return FixIntake().build_write(messages, NOW_S)


def receive_queued_fixes(intake, duration_s):
    payload = encode_queued_fix(FIX, 0, None)
    times_s = range(0, int(duration_s) + 1, 5)
    intake.build_write([FixMessage("pi", "fix", payload, time_s) for time_s in times_s], NOW_S)


def test_plain_fix_is_timed_by_arrival_and_age():
    (record,) = build_write(FixMessage("tag", "fix", FIX.as_json(3).encode(), -20.0)).records
    assert record.time_s == NOW_S - 23


def test_queued_plain_fix_is_only_forwarded():
    write = build_write(FixMessage("pi", "fix", encode_queued_fix(FIX, 0, None), 0.0))
    assert write.records == []
    assert write.live_fixes == [("pi", FIX)]


@pytest.mark.parametrize(
    "entry",
    [
        ENTRY._replace(fields={"status": "ok", "x": 1}),
        ENTRY._replace(fields=None),
        ENTRY._replace(time_s=NOW_S + 60),
        ENTRY._replace(time_s=-1e300),
        ENTRY._replace(sequence=2**64),
        ENTRY._replace(stream_id=""),
    ],
)
def test_invalid_entry_does_not_block_batch(entry):
    write = build_write(build_message([entry, ENTRY]))
    assert len(write.records) == 1
    assert write.receipts[0].is_stored


@pytest.mark.parametrize("sent_s", [None, NOW_S - 25, NOW_S + 5])
def test_untimely_batch_is_not_stored(sent_s):
    write = build_write(build_message([ENTRY], sent_s=sent_s))
    assert write.records == []
    assert not write.receipts[0].is_stored


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"{}",
        zlib.compress(b"[]", wbits=-15),
        zlib.compress(b'{"version": 2, "request": "a"}', wbits=-15),
        zlib.compress(b" " * 10**7, wbits=-15),
        build_message([ENTRY] * (MAX_BATCH_FIXES + 1)).payload,
    ],
    ids=["empty", "uncompressed", "list", "version", "too large", "too many"],
)
def test_malformed_batch_is_ignored(payload):
    assert build_write(FixMessage("pi", "live", payload, 0.0)).receipts == []


def test_backlogs_take_turns_after_live_fixes():
    intake = FixIntake()
    backlogs = [build_message([ENTRY] * MAX_BATCH_FIXES, "backlog", device) for device in "ab"]
    first = intake.build_write([*backlogs, build_message([ENTRY], device="c")], NOW_S)
    second = intake.build_write(backlogs[:1], NOW_S)
    assert [receipt.device for receipt in first.receipts + second.receipts] == ["c", "a", "b"]


def test_live_fixes_are_limited_for_each_device():
    flood = [build_message([ENTRY] * MAX_BATCH_FIXES)] * 3
    write = build_write(*flood, build_message([ENTRY], device="other"))
    assert [receipt.device for receipt in write.receipts] == ["pi", "other"]


def test_missing_batches_are_reported():
    intake = FixIntake()
    receive_queued_fixes(intake, 2 * UNDELIVERED_TIMEOUT_S)
    assert intake.find_undelivered_devices(2 * UNDELIVERED_TIMEOUT_S) == ["pi"]


def test_stored_batch_ends_report():
    intake = FixIntake()
    receive_queued_fixes(intake, 2 * UNDELIVERED_TIMEOUT_S)
    intake.build_write([build_message([ENTRY])], NOW_S)
    assert intake.find_undelivered_devices(2 * UNDELIVERED_TIMEOUT_S) == []
