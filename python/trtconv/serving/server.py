"""The server's life: listening, and the drain on a signal."""

import asyncio
import logging
import signal
import socket
import sys
import time

from aiohttp import web

from trtconv.errors import Error
from trtconv.runtime.loading import Runnable
from trtconv.serving.endpoints import CLIENT_FAULTS, Endpoints
from trtconv.serving.settings import Settings

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_IDLE_SECONDS = 0.5  # For so long an open connection still gets a 503, where it would otherwise see a reset.

_log = logging.getLogger("trtconv.serving.http")
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], CLIENT_FAULTS)))


def serve(model: Runnable, name: str, settings: Settings) -> None:
    """Answers requests until SIGTERM or SIGINT, and then those that it has accepted."""
    with _listen(settings.host, settings.port) as listener:
        asyncio.run(_serve(model, name, settings, listener))
    for number in _SIGNALS:  # A second signal must not spoil the exit status.
        signal.signal(number, signal.SIG_IGN)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot listen on {host}, port {port}: {cause}. Give another --host or --port.") from None


async def _serve(model: Runnable, name: str, settings: Settings, listener: socket.socket) -> None:
    endpoints, stop = Endpoints(model, name, settings), asyncio.Event()
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(
        endpoints.application(), access_log=None, logger=_log, shutdown_timeout=1, handler_cancellation=True
    )
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=1024)
        await site.start()
        host, port = listener.getsockname()[:2]
        batches = f" in batches of up to {endpoints.scheduler.limit}" if settings.max_batch > 1 else ""
        print(f"Serving {name}{batches} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        await stop.wait()
        endpoints.draining = True
        # asyncio would leave a connection hanging if its listener closed between the accept and the set-up.
        asyncio.get_running_loop().remove_reader(listener)
        await asyncio.sleep(0.01)
        await site.stop()
        await _drain(endpoints, runner, settings.drain_seconds)
    finally:
        await runner.cleanup()
        endpoints.scheduler.close()
        endpoints.codec.close()


async def _drain(endpoints: Endpoints, runner: web.AppRunner, seconds: float) -> None:
    """Waits until every accepted request's reply has left this process."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        transports = [connection.transport for connection in runner.server.connections] if runner.server else []
        sending = any(transport is None or transport.get_write_buffer_size() for transport in transports)
        if not endpoints.held and not sending and (not transports or waited > _IDLE_SECONDS):
            return
        await asyncio.sleep(0.01)
    if endpoints.held:
        print(f"warning: {endpoints.held} requests were not answered within --drain-seconds.", file=sys.stderr)
