"""Defers SIGINT, SIGTERM and SIGHUP until the current step has been saved."""

import contextlib
import os
import signal
import threading
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0

    def __enter__(self) -> StopRequest:
        # Ignored signals stay ignored, such as SIGHUP under nohup.
        handled = [n for n in STOP_SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
        handled *= threading.current_thread() is threading.main_thread()  # other threads cannot set handlers
        self._previous_handlers = {number: signal.signal(number, self._handle_signal) for number in handled}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle_signal(self, number: int, _: Any) -> None:
        # torchrun forwards signals, so a rank may receive the same one twice.
        if self.signal == number == signal.SIGINT and "RANK" not in os.environ:
            raise KeyboardInterrupt
        self.signal = number
        with contextlib.suppress(OSError):  # stderr may be a pipe that the same signal closed
            os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")
