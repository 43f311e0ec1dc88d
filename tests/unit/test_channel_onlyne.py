"""Reading the onlyne daemon's database, without a daemon."""

import sqlite3
from contextlib import closing

import gevent
import pytest

from swarm_channel_onlyne import Daemon, DaemonMessage
from swarm_errors import StorageError

CREATE_MESSAGES = """
    CREATE TABLE messages (message_id, channel_id, conversation_id, direction, text);
    INSERT INTO messages VALUES
        ('m1', 'loopback', 'self', '"inbound"', 'first'),
        ('m2', 'telegram', 'chat', '"inbound"', 'another channel'),
        ('m3', 'loopback', 'self', '"outbound"', NULL),
        ('m4', 'loopback', 'self', '"inbound"', 'last');"""


@pytest.fixture
def daemon(tmp_path):
    return Daemon(str(tmp_path), {})


@pytest.fixture
def database_path(tmp_path):
    (tmp_path / ".onlyne").mkdir()
    return tmp_path / ".onlyne/state.db"


@pytest.fixture
def database(database_path):
    with closing(sqlite3.connect(database_path, autocommit=True)) as connection:
        connection.executescript(CREATE_MESSAGES)
        yield connection


@pytest.mark.usefixtures("database")
def test_read_messages_returns_a_page_of_loopback_messages(daemon):
    assert daemon.read_messages(2, limit=1) == [DaemonMessage(3, "m3", "self", "outbound", b"")]


def test_read_messages_returns_nothing_before_the_schema_exists(daemon, database_path):
    assert daemon.read_messages(0, limit=10) == []
    database_path.touch()
    assert daemon.read_messages(0, limit=10) == []


def test_read_messages_yields_while_the_database_is_locked(daemon, database):
    database.execute("BEGIN EXCLUSIVE")
    gevent.spawn(database.execute, "COMMIT")
    assert [message.row_id for message in daemon.read_messages(0, limit=10)] == [1, 3, 4]


def test_read_messages_raises_storage_error_for_a_corrupt_database(daemon, database_path):
    database_path.write_bytes(b"not a database" * 100)
    with pytest.raises(StorageError, match=r"state\.db"):
        daemon.read_messages(0, limit=10)
