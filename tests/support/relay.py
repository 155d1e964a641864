"""A link to a local port that can be slow, or stand still."""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    """Forwards a port of its own to `url`'s, `delay` seconds late in each direction, while `flowing` is set.

    With `through`, it forwards to that Unix socket instead.
    """

    def __init__(self, url, delay=0.0, through=None):
        port, self._delay = urlsplit(url).port, delay
        self._family, self._far = (socket.AF_UNIX, str(through)) if through else (socket.AF_INET, ("127.0.0.1", port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{port}/", f":{self._listener.getsockname()[1]}/")
        self.flowing = threading.Event()
        self.flowing.set()
        _start(self._accept)

    def close(self):
        self.flowing.set()
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(self._family)
                far.connect(self._far)
                for source, sink in ((near, far), (far, near)):
                    on_the_way = queue.SimpleQueue()
                    _start(self._take, source, on_the_way)
                    _start(self._deliver, on_the_way, sink)

    def _take(self, source, on_the_way):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                on_the_way.put((time.monotonic() + self._delay, data))
        on_the_way.put(None)

    def _deliver(self, on_the_way, sink):
        with sink, suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                self.flowing.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
