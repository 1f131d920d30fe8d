import pickle
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray

from farm.checks.context import Context, Ending
from farm.driver.cluster import start_monitor
from farm.plan import StagePlan
from farm.runner.sender import Sender
from farm.shortcut import Shortcut, ShortcutServer
from tests.judging import falling, steps


def test_a_ticket_opens_one_connection_and_a_wrong_token_none():
    with ShortcutServer("127.0.0.1") as server:
        ticket = server.admit(lambda offset, data: (offset + len(data), "overrun"))
        with pytest.raises(ConnectionError):
            Shortcut(replace(ticket, token=bytes(len(ticket.token)))).ingest(0, b"")
        assert Shortcut(ticket).ingest(5, bytes(1_000_000)) == (1_000_005, "overrun")
        with pytest.raises(ConnectionError):
            Shortcut(ticket).ingest(0, b"")


def test_when_the_connection_breaks_each_event_is_still_judged_once(cluster, tmp_path):
    monitor, events = start_monitor(), steps(loss=falling())
    context = pickle.dumps(Context(checks={"progress": {"values": 40}}))
    order = SimpleNamespace(key="k", node_rank=0, stage=StagePlan(name="train", run=""))
    sender = Sender(tmp_path / "events", monitor, order, context, obey=pytest.fail)
    sender.start()
    for part in (events[:10], events[10:20]):
        sender.put(part)
        sender.drain()
    # The next batch arrives, and its answer is lost.
    sender._shortcut._connection.shutdown(socket.SHUT_RD)
    sender.put(events[20:])
    verdict = ray.get(monitor.close.remote("k", {0: sender.drain()}, Ending()))
    sender.close()
    assert (verdict.status, verdict.trace.loss.values, verdict.trace.loss.repeats) == ("passed", falling(), False)
