"""The examples of parameter servers, Ray and Dask, on a Hadoop that reaches no other host."""

import contextlib
import shlex

import pytest
import role_examples
from sandbox_harness import Sandbox
from sealed import sealed

pytestmark = [pytest.mark.hadoop, pytest.mark.extended]


class SealedSandbox(Sandbox):
    """Only the command line can reach it."""

    def __init__(self, home):
        super().__init__(home)
        self._cleanup = contextlib.ExitStack()
        self.seal = self._cleanup.enter_context(sealed(self.home.parent))
        line = shlex.join([*self.seal.enter, str(self.program)])
        self.program = self.home.with_name("yarn-gpu")
        self.program.write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        self.program.chmod(0o700)

    def down(self):
        with self._cleanup:
            super().down()


def test_parameter_servers_ray_and_dask_run_together_send_nothing_out_and_leave_nothing():
    with SealedSandbox.started() as cluster:
        # The first job starts what stays, such as skein's driver.
        cluster.run("wait", cluster.submit("true"))
        names = list(role_examples.ENVIRONMENTS)
        role_examples.run_together(cluster, cluster.seal, names, cluster.home.parent)
