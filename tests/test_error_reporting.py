"""A bug surfaces as itself, never as the user's corrupt file, bad request or bad message."""

import os
import socket
import sqlite3
import ssl
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPSConnection

import pytest

from fedloc.errors import CorruptionError
from fedloc.model.metadata import ModelMetadata
from fedloc.storage.database import Database, verify_checksum
from fedloc.storage.formats import Format
from fedloc.surveys.files import json_lines
from fedloc.surveys.files.read import read_survey
from fedloc.web.certificate import ensure_certificate
from fedloc.web.server import Address, create_app, parse_request, require_token, serve_in_background
from fedloc_coordinator.service.embedded_broker import find_free_port
from fedloc_coordinator.simulation.simulation import Simulation
from fedloc_edge.client import client
from fedloc_export.model_file import read_model
from support import MOSQUITTO, build_config, run_cli, run_failing


def raise_value_error(*_, **__):
    raise ValueError("a bug")


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "a.db", "CREATE TABLE items (content BLOB)", Format("a"), "Restore.")


@pytest.mark.parametrize("error_type", [TypeError, ValueError, KeyError, MemoryError])
def test_bug_in_transaction_propagates(database, error_type):
    with pytest.raises(error_type), database.transaction():
        raise error_type


@pytest.mark.parametrize("query", ["SELECT typo FROM items", "SELEC 1", "SELECT ?"])
def test_invalid_sql_propagates(database, query):
    with pytest.raises(sqlite3.Error), database.transaction() as db:
        db.execute(query)


def test_wrong_checksum_is_corruption(database):
    with pytest.raises(CorruptionError, match="checksum"), database.transaction():
        verify_checksum(b"content0000")


def test_altered_table_definition_is_corruption(database):
    database.path.write_bytes(database.path.read_bytes().replace(b"content", b"cantent"))
    with pytest.raises(CorruptionError), database.transaction() as db:
        db.execute("SELECT content FROM items")


def test_bug_in_model_loading_propagates(files, monkeypatch):
    monkeypatch.setattr(ModelMetadata, "validate", raise_value_error)
    with pytest.raises(ValueError, match="a bug"):
        read_model(files / "model.tflite")


def test_bug_in_survey_reader_propagates(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"wifi": {"a": -50}, "room": "A"}')
    monkeypatch.setattr(json_lines, "normalize_ap_name", raise_value_error)
    with pytest.raises(ValueError, match="a bug"):
        read_survey(tmp_path / "a.jsonl")


def test_bug_in_local_training_propagates(partial_model, walks, monkeypatch):
    monkeypatch.setattr(client, "build_update", raise_value_error)
    with pytest.raises(ValueError, match="a bug"):
        Simulation(partial_model, walks, build_config()).run(1)


@dataclass(frozen=True)
class CountRequest:
    count: int


@pytest.fixture
def app():
    app = create_app(__name__, 1000)
    app.post("/count", endpoint="count")(lambda: {"count": parse_request(CountRequest).count})
    app.get("/bug", endpoint="bug")(lambda: {}["missing"])
    return app


def test_bug_in_route_is_logged_500(app, caplog):
    assert app.test_client().get("/bug").status_code == 500
    assert "KeyError: 'missing'" in caplog.text


@pytest.mark.parametrize("body", [{}, {"count": "3"}, [3]])
def test_invalid_request_is_400(app, body):
    assert app.test_client().post("/count", json=body).status_code == 400


def test_malformed_origin_is_403(app):
    require_token(app, None, "No token.")
    response = app.test_client().post("/count", json={"count": 1}, headers={"Origin": "http://["})
    assert response.status_code == 403


def test_idle_connections_do_not_block_requests(app, tmp_path):
    certificate = ensure_certificate(tmp_path / "page.pem", "localhost")
    context = ssl.create_default_context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with (
        serve_in_background(app, Address("127.0.0.1", 0), certificate) as address,
        ExitStack() as stack,
    ):
        for _ in range(100):
            stack.enter_context(socket.create_connection(address))
        with closing(HTTPSConnection(*address, timeout=30, context=context)) as connection:
            connection.request("GET", "/unknown")
            assert connection.getresponse().status == 404


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise AttributeError('no attribute bool8')", "fails to import (AttributeError: no attr"),
        ("raise ModuleNotFoundError(name='tensorflow')", "is not installed in this Python"),
    ],
)
def test_train_reports_unusable_tensorflow(files, tmp_path, source, cause):
    (tmp_path / "tensorflow.py").write_text(source)
    arguments = ("train", files / "survey.csv", "-o", tmp_path / "model.tflite")
    message = run_failing("coordinator", *arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert cause in message
    assert "make install" in message


@pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")
def test_serve_reports_broker_exit_and_output(tmp_path):
    state = ("--state", tmp_path / "fleet")
    run_cli("coordinator", "init", *state, "--port", find_free_port())
    (tmp_path / "fleet/broker/broker.pem").write_text("not a certificate")
    stderr = run_cli("coordinator", "serve", "--run-broker", *state, ok=False).stderr
    message = stderr.splitlines()[-1]
    assert message.startswith("Error: Mosquitto exited with status 1.")
    assert "Unable to load server certificate" in message
