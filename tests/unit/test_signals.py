import asyncio
import signal
import socket
import sys
import threading
import time
import weakref

import pytest

from seatrial.base.signals import RESEND_AFTER_S, Signals
from seatrial.probes import stream


def in_a_finalizer(action, *arguments):
    weakref.finalize(set(), action, *arguments)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_arrives_in_a_finalizer_still_interrupts_the_work_once(number):
    with Signals():
        with pytest.raises(KeyboardInterrupt):
            in_a_finalizer(signal.raise_signal, number)
            time.sleep(10)
        signal.raise_signal(number)


def test_a_swallowed_signal_does_not_interrupt_a_restore_that_began_meanwhile():
    with Signals() as signals:
        in_a_finalizer(signal.raise_signal, signal.SIGINT)
        signals.hold()
        time.sleep(3 * RESEND_AFTER_S)
        assert signals.are_held


def test_a_swallowed_signal_is_not_sent_again_once_the_run_has_ended():
    received = []
    before = signal.signal(signal.SIGTERM, lambda *_: received.append("signal"))
    try:
        with Signals():
            in_a_finalizer(signal.raise_signal, signal.SIGINT)
        time.sleep(3 * RESEND_AFTER_S)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == []


def test_other_errors_in_finalizers_are_still_reported(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with Signals():
        in_a_finalizer(int, "no number")
    assert [swallowed.exc_type for swallowed in reported] == [ValueError]
    assert sys.unraisablehook == reported.append


def test_a_signal_while_a_reply_is_read_ends_the_request_and_is_not_taken_for_a_cut_connection():
    endings = []

    async def request(connection):
        lost = asyncio.Event()

        class Reader(asyncio.Protocol):
            def data_received(self, _):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.01)

            def connection_lost(self, _):
                lost.set()

        transport, _ = await asyncio.get_running_loop().create_connection(Reader, sock=connection)
        try:
            servers.send(b"a token")
            await asyncio.wait_for(lost.wait(), 10)
        except asyncio.CancelledError:
            endings.append("cancelled")
        transport.close()

    ours, servers = socket.socketpair()
    with servers, Signals(), pytest.raises(KeyboardInterrupt):
        stream.run(request(ours))
    assert endings == ["cancelled"]
