"""State stores for tests, in either database."""

import contextlib
import secrets

from yarn_gpu.base.files import write_private
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import open_store


def empty_state(url, folder):
    """Empty the database, and return the configuration's keys for it, with a new key file."""
    import psycopg  # slow to import, and the quick tests need none of it

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("DROP SCHEMA IF EXISTS yarn_gpu CASCADE")
    write_private(key := folder / "state.key", secrets.token_hex(32).encode())
    return {"state_url": url, "state_key_file": str(key)}


def config_for(state_dir, keys, lease_s=300):
    """Nothing renews a lease in these tests, so by default it is long."""
    return Config(state_dir=str(state_dir), backend="local", state_lease_s=lease_s, **keys)


@contextlib.contextmanager
def active_store(config):
    with open_store(config, Host()) as store:
        assert store.acquire(SchedulerInfo("first", "first:7390"))
        yield store
        store.lease.release()


def let_lease_run_out(database):
    database.unguarded("UPDATE lease SET renewed_s = renewed_s - length_s")
