"""`InputFifo` on real FIFOs. No test yields, so reads happen only where a test requests them."""

import os
from contextlib import closing

import pytest

from swarm_errors import StorageError
from swarm_paths import generate_id
from swarm_proto import Message, format_message
from swarm_workspaces import FifoRegistry, InputFifo

SENDER_TASK_ID = generate_id()


def build_task(payload, parent=SENDER_TASK_ID):
    return format_message(Message(generate_id(), "a", parent, 1, payload))


class FifoFixture:
    """An `InputFifo` that stores its messages in a list, or fails while `is_storage_full`."""

    def __init__(self, path):
        self.path = path
        self.messages = []
        self.truncated_messages = []
        self.is_storage_full = False
        self.registry = FifoRegistry(events=None)
        self.reader = InputFifo(str(path), self.registry, self._store_messages)
        self._is_closed = False

    def open_writer(self):
        return self.path.open("wb", buffering=0)

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            with closing(self.registry.selector):
                self.reader.close(self.truncated_messages.append)

    def _store_messages(self, messages):
        if self.is_storage_full:
            raise StorageError("disk full")
        self.messages += messages


@pytest.fixture
def fifo(tmp_path):
    with closing(FifoFixture(tmp_path / "in")) as instance:
        yield instance


def test_last_message_is_stored_only_at_eof(fifo):
    tasks = [build_task(b"first"), build_task(b"second")]
    with fifo.open_writer() as writer:
        writer.write(b"".join(tasks))
        fifo.reader.read_available()
        assert fifo.messages == tasks[:1]
    fifo.reader.read_available()
    assert fifo.messages == tasks


def test_drain_terminates_only_the_message_of_the_given_sender(fifo):
    task = build_task(b"payload")
    with fifo.open_writer() as writer:
        writer.write(task)
        fifo.registry.drain(generate_id())
        assert fifo.messages == []
        fifo.registry.drain(SENDER_TASK_ID)
        assert fifo.messages == [task]


def test_message_is_stored_once_after_a_storage_error(fifo):
    task = build_task(b"payload")
    fifo.path.write_bytes(task)
    fifo.is_storage_full = True
    with pytest.raises(StorageError):
        fifo.reader.read_available()
    fifo.is_storage_full = False
    fifo.registry.drain(SENDER_TASK_ID)
    fifo.reader.read_available()
    assert fifo.messages == [task]


def test_close_treats_a_message_without_a_final_newline_as_truncated(fifo):
    complete_task = build_task(b"complete\n")
    truncated_task = build_task(b"trunc")
    with fifo.open_writer() as writer:
        writer.write(complete_task + truncated_task)
        fifo.close()
    assert fifo.messages == [complete_task]
    assert fifo.truncated_messages == [truncated_task]


def test_repair_recreates_only_a_deleted_fifo(fifo):
    assert not fifo.reader.repair()
    os.unlink(fifo.path)
    assert fifo.reader.repair()
    assert fifo.path.is_fifo()


def test_drain_finds_a_message_after_the_unclosed_fence_of_another_sender(fifo):
    tasks = [build_task(b"```\n", parent=generate_id()), build_task(b"payload")]
    with fifo.open_writer() as writer:
        writer.write(b"".join(tasks))
        fifo.registry.drain(SENDER_TASK_ID)
        assert fifo.messages == tasks
