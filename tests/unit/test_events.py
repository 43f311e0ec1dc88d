from contextlib import closing
from unittest.mock import Mock

import pytest

from swarm_errors import StorageError, compute_backoff, convert_storage_errors
from swarm_events import EventBus, Signal
from swarm_ledger import Ledger
from swarm_task import AlertKind


@pytest.fixture
def events(tmp_path):
    with closing(Ledger(str(tmp_path / "swarm.db"), writable=True)) as ledger:
        bus = EventBus(ledger)
        yield bus
        bus.kill_greenlets()


def test_signal_calls_every_listener_when_one_disconnects_during_emit():
    signal = Signal()
    received = []

    def disconnect_self(_value):
        signal.disconnect(disconnect_self)

    signal.connect(disconnect_self)
    signal.connect(received.append)
    signal.emit(1)
    signal.emit(2)
    assert received == [1, 2]


def test_repeated_alert_is_counted_and_emitted_once(events):
    event_types = []
    events.subscribers.add(lambda event: event_types.append(event["type"]))
    for _ in range(3):
        events.raise_alert(AlertKind.SPOOL, "a", "corrupt")
    assert [alert.count for alert in events.alerts] == [3]
    assert event_types == ["alert"]


def test_storage_error_is_retried_and_raises_alert(events):
    function = Mock(side_effect=[StorageError("disk full"), "stored"])
    assert events.retry_on_storage_error(function) == "stored"
    assert [alert.kind for alert in events.alerts] == [AlertKind.STORAGE]


def test_os_error_is_not_retried(events):
    function = Mock(side_effect=[PermissionError(), "stored"])
    with pytest.raises(PermissionError):
        events.retry_on_storage_error(function)
    assert events.alerts == []


def test_convert_storage_errors_converts_os_error(tmp_path):
    with pytest.raises(StorageError, match=r"result\.json"), convert_storage_errors():
        (tmp_path / "missing/result.json").write_text("")


@pytest.mark.parametrize(("retry_index", "expected_s"), [(0, 5), (2, 20), (7, 600), (10**6, 600)])
def test_backoff_doubles_up_to_maximum(retry_index, expected_s):
    assert compute_backoff(retry_index, initial_s=5, max_s=600) == expected_s
