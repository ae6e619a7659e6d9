"""Real daemons to be killed and limited, and the links to them to be slowed and cut."""

import contextlib
import resource
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from support import PATIENCE

# The program itself, since Python's own memory would blur what is measured.
COMMAND = Path(sys.executable).with_name("gradpool")


class Daemon:
    """`gradpool serve`, which works in `folder` and logs to a file there."""

    def __init__(self, folder, *flags, listen="127.0.0.1:0", prefix=()):
        self._words = [*prefix, COMMAND, "serve", f"--listen={listen}", *flags]
        self._folder = folder
        self._log = folder / f"{listen}.log"
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._words, cwd=self._folder, stdout=subprocess.PIPE, stderr=log, text=True
            )
        with self.process.stdout as output:
            ready = output.readline()
        assert ready, self.log()
        self.address = ready.split()[-1]

    def end(self, how):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def log(self):
        return self._log.read_text()

    def status(self, field):
        """A number of /proc/PID/status. Memory is in KiB."""
        text = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(text.split(f"{field}:")[1].split()[0])

    def descriptors(self):
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    @contextlib.contextmanager
    def limited(self, kind, most):
        pid = self.process.pid
        before = resource.prlimit(pid, kind)
        resource.prlimit(pid, kind, (most, before[1]))
        try:
            yield
        finally:
            resource.prlimit(pid, kind, before)

    def short_of_memory(self, spare):
        """The system gives it only so many more bytes."""
        return self.limited(resource.RLIMIT_AS, self.status("VmSize") * 1024 + spare)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


def endpoint(address):
    host, port = address.split(":")
    return host, int(port)


class Link:
    """A proxy on loopback. Each connection carries `rate` bytes a second each way, if it is set."""

    def __init__(self, address, rate=None):
        self.rate = rate
        self.uploaded = self.downloaded = 0
        self.is_down = False
        self.target = address  # Of the connections to come.
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._join, args=self._listener.accept(), daemon=True
                ).start()

    def _join(self, near, _peer):
        with near, socket.socket() as far:
            if self.is_down or far.connect_ex(endpoint(self.target)) != 0:
                return
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Otherwise loopback's buffers would take whole payloads at once.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            self._sockets.add(near)
            back = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
            back.start()
            self._pump(near, far, True)
            back.join()
            self._sockets.remove(near)

    def _pump(self, source, sink, is_upload):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14 if self.rate else 1 << 20):
                if rate := self.rate:
                    time.sleep(len(data) / rate)
                sink.sendall(data)
                self.uploaded += len(data) * is_upload
                self.downloaded += len(data) * (not is_upload)
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for near in list(self._sockets):
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
