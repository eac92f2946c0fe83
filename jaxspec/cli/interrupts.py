"""Makes Ctrl-C end a command at once, even while XLA compiles or the device runs."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

INTERRUPTED = 130
"""The exit status after Ctrl-C."""


@contextlib.contextmanager
def stopping_at_once(message: str, *, owns_process: bool) -> Iterator[None]:
    """Within this, Ctrl-C prints `message` and exits. Nothing is cleaned up, so flush all output.

    Python handles a signal only once native code returns, but it writes the signal's number to a
    socket at once, and a thread watches that. Unless `owns_process`, KeyboardInterrupt is raised.
    """
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (owns_process and is_usual and threading.current_thread() is threading.main_thread()):
        try:
            yield
        except KeyboardInterrupt:
            print(message, end="", file=sys.stderr)
            raise
        return

    listener, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_exit_on_interrupt, args=(listener, message), daemon=True).start()
    with sender:
        earlier = signal.set_wakeup_fd(sender.fileno())
        signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.set_wakeup_fd(earlier)


def _exit_on_interrupt(listener: socket.socket, message: str) -> None:
    with listener:
        while signals := listener.recv(64):
            if signal.SIGINT in signals:
                with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that we write to.
                    print("\n" * sys.stderr.isatty() + message, file=sys.stderr, flush=True)
                os._exit(INTERRUPTED)
