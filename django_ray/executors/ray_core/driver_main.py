"""The entry point of the driver process, which connects to Ray and exits with its worker."""

import asyncio
import logging
import os
import shutil
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import psutil
import ray

from django_ray.executors import ray_cluster, ray_internals
from django_ray.executors.ray_core.driver import Driver
from django_ray.supervision import protocol
from django_ray.supervision.protocol import Connect

EXIT_TIMEOUT_SECONDS = 3.0


def _connect_to_ray(settings: Connect, temp_directory: str) -> str | None:
    options: dict[str, Any] = {"runtime_env": settings.runtime_env, "logging_level": logging.ERROR}
    ray_internals.suppress_worker_died_logs()
    if settings.address:
        context = ray.init(settings.address, **options)
    else:
        context = ray_internals.start_local_ray(temp_directory, **options)
    return context.dashboard_url or None


def _exit_with_worker(temp_directory: str) -> None:
    """Exit after the liveness pipe closes, even if Ray hangs connecting or disconnecting."""
    os.read(int(sys.argv[2]), 1)
    threading.Event().wait(EXIT_TIMEOUT_SECONDS)
    _kill_children_and_exit(temp_directory)


def _kill_children_and_exit(temp_directory: str, *, keep_logs: bool = False) -> NoReturn:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    if not keep_logs:
        shutil.rmtree(temp_directory, ignore_errors=True)
    os._exit(0)


def main() -> None:
    """Run the driver. The arguments are the socket, the liveness pipe and a temporary directory."""
    worker_socket = socket.socket(fileno=int(sys.argv[1]))
    for descriptor in sys.argv[1:3]:
        os.set_inheritable(int(descriptor), False)
    temp_directory = sys.argv[3]
    threading.Thread(target=_exit_with_worker, args=(temp_directory,), daemon=True).start()
    try:
        header = worker_socket.recv(protocol.FRAME_HEADER.size, socket.MSG_WAITALL)
        body = worker_socket.recv(protocol.FRAME_HEADER.unpack(header)[0], socket.MSG_WAITALL)
        (settings,) = protocol.FrameDecoder().feed(header + body)
        assert isinstance(settings, Connect)
        try:
            dashboard_url = _connect_to_ray(settings, temp_directory)
        except Exception as error:
            failure = protocol.DriverFailure(
                ray_cluster.summarize_error(error), ray_cluster.is_misconfiguration(error)
            )
            worker_socket.sendall(protocol.encode_frame(failure))
            # The worker decides whether to delete the logs.
            _kill_children_and_exit(temp_directory, keep_logs=True)
        driver = Driver(settings, dashboard_url)
        asyncio.new_event_loop().run_until_complete(driver.run(worker_socket))
        if settings.address:
            ray.shutdown()
    except Exception:
        traceback.print_exc()
    finally:
        _kill_children_and_exit(temp_directory)
