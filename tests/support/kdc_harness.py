"""A Kerberos KDC for tests that need no Hadoop."""

from contextlib import contextmanager

from yarn_gpu.base.files import private_folder
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.kdc import Kdc, check_installed
from yarn_gpu_scheduler.tools.sandbox.ports import free_ports


def has_kerberos():
    try:
        check_installed()
    except YarnGpuError:
        return False
    return True


@contextmanager
def running_kdc(folder, *names):
    """A KDC on its own, for as long as the block lasts."""
    layout = Layout(private_folder(folder).resolve())
    kdc, daemons = Kdc(layout.kerberos), Daemons(layout)
    try:
        kdc.start(daemons, names, next(free_ports()))
        yield kdc
    finally:
        daemons.stop_all()
