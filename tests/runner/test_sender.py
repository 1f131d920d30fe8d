import pickle
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from farm.backends.ray.cluster import start_monitor
from farm.model.context import Context, Ending
from farm.model.plan import StagePlan
from farm.runner.sender import Sender
from farm.util.event_socket import EventSocket, EventSocketServer
from tests.helpers.judging import falling, steps


def test_a_ticket_opens_one_connection_and_a_wrong_token_none():
    with EventSocketServer("127.0.0.1") as server:
        ticket = server.admit(lambda offset, data: (offset + len(data), "snapshot"))
        with pytest.raises(ConnectionError):
            EventSocket(replace(ticket, token=bytes(len(ticket.token)))).ingest(0, b"")
        assert EventSocket(ticket).ingest(5, bytes(1_000_000)) == (1_000_005, "snapshot")
        with pytest.raises(ConnectionError):
            EventSocket(ticket).ingest(0, b"")


def test_when_the_connection_breaks_each_event_is_still_judged_once(cluster, tmp_path):
    monitor, events = start_monitor(), steps(loss=falling())
    context = pickle.dumps(Context(checks={"progress": {"values": 40}}))
    spec = SimpleNamespace(key="k", node_rank=0, stage=StagePlan(name="train", run=""))
    sender = Sender(tmp_path / "events", monitor, spec, context, on_request=pytest.fail)
    sender.start()
    for part in (events[:10], events[10:20]):
        sender.put(part)
        sender.drain()
    # The next batch arrives, and its answer is lost.
    sender._socket._connection.shutdown(socket.SHUT_RD)
    sender.put(events[20:])
    verdict = monitor.call("close", "k", {0: sender.drain()}, Ending())
    sender.close()
    assert (verdict.status, verdict.trace.loss.values, verdict.trace.loss.repeats) == ("passed", falling(), False)
