"""Two real schedulers on one PostgreSQL. Each can be killed, frozen or cut off from it."""

import contextlib
import json
import secrets
import shutil
import signal
import socket
import subprocess
import threading

import psutil
from harness import Cluster, free_port, processes_with, until
from scraping import get

from yarn_gpu.base.files import write_private
from yarn_gpu.protocol.rpc.endpoint import read_endpoint

LOCAL = {"backend": "local", "local": {"nodes": 2, "gpus": 4}}


class Relay:
    """Passes TCP on to a loopback port. While it stalls, it closes nothing and passes nothing."""

    def __init__(self, target_port):
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.port = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self.stall, self.resume = self._flowing.clear, self._flowing.set
        self.resume()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.resume()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        self._flowing.wait()
        target = ("127.0.0.1", self._target_port)
        with contextlib.suppress(OSError), near, socket.create_connection(target) as far:
            back = threading.Thread(target=self._pass, args=(far, near), daemon=True)
            back.start()
            self._pass(near, far)
            back.join()

    def _pass(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                target.sendall(data)
        self._flowing.wait()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Scheduler:
    """One `yarn-gpu serve`, which reaches the database through a relay of its own."""

    def __init__(self, pair, name, url, database_port, config):
        self._pair = pair
        self.relay = Relay(database_port)
        self.address, self.metrics_port = f"127.0.0.1:{free_port()}", free_port()
        self.dashboard_port = free_port()
        self.state_dir, self.log = pair.home / name, pair.home / f"{name}.log"
        self.config_file = pair.home / f"{name}.yaml"
        self._config = {
            **config,
            "state_dir": str(self.state_dir),
            "state_url": url.replace(f":{database_port}/", f":{self.relay.port}/"),
            "listen": self.address,
            "monitoring": {"listen": f"127.0.0.1:{self.metrics_port}"},
            "dashboard": {"listen": f"127.0.0.1:{self.dashboard_port}"},
        }
        self.configure()
        self.process = None

    def configure(self, **changes):
        self.config_file.write_text(json.dumps(self._config | changes))

    def start(self):
        command = [self._pair.program, "serve", "--config", self.config_file]
        with self.log.open("ab") as out:
            self.process = subprocess.Popen(command, env=self._pair.env, stdout=out, stderr=out)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(120)

    def lose_host(self):
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.state_dir)

    def health(self):
        """Its answer to /health, which is empty while it starts."""
        assert self.process.poll() is None, self.log.read_text()
        try:
            return json.loads(get(self.metrics_port, "/health")[1])
        except OSError:
            return {}

    def stands_by_for(self, other):
        """A scheduler lists itself as a standby only once it is ready to take over."""
        health = self.health()
        return health.get("active") == other.address and self.address in health["standbys"]


class SchedulerPair(Cluster):
    """By default on the local backend. For YARN, give a sandbox's `env` and the keys for it."""

    def __init__(self, home, postgres, *, env=None, **config):
        super().__init__(home)
        self.home.mkdir(parents=True)
        self.env = {**self.env, **(env or {}), "YARN_GPU_HOME": str(self.home)}
        self.postgres, self.url = postgres, postgres.new_database()
        write_private(self.home / "state.key", secrets.token_hex().encode())
        config = {
            "state_key_file": "state.key",
            "job_root": "jobs",
            "simulated_gpus": True,
            "access": {"trust_all_users": True},
            **({} if "backend" in config else LOCAL),
            **config,
        }
        self.schedulers = [Scheduler(self, n, self.url, postgres.port, config) for n in "ab"]

    @property
    def endpoint(self):
        return read_endpoint(self.home / "client.yaml")

    def start(self):
        for scheduler in self.schedulers:
            scheduler.start()
        file = self.settled()[0].state_dir / "client.yaml"
        until(lambda: file.exists() and len(read_endpoint(file).addresses) == 2)
        shutil.copy(file, self.home)
        return self

    def settled(self):
        """Wait until one is active and the other is ready to take over. Return both."""

        def roles():
            for active, standby in (self.schedulers, self.schedulers[::-1]):
                if standby.stands_by_for(active) and active.health().get("role") == "active":
                    return active, standby
            return None

        return until(roles, what=self.logs)

    def logs(self):
        return "".join(one.log.read_text() for one in self.schedulers if one.log.exists())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        for scheduler in self.schedulers:
            if scheduler.process:
                scheduler.stop(signal.SIGKILL)
            scheduler.relay.close()
        for process in processes_with("YARN_GPU_HOME", str(self.home)):
            with contextlib.suppress(psutil.Error):
                process.kill()
        assert "Traceback" not in self.logs(), self.logs()
