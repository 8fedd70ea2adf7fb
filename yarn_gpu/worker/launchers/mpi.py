"""MPI without ssh.

Worker 0 runs the job's own mpiexec. Its remote shell is our agent, whose command goes through the
master to the worker that it is meant for. Each daemon then starts shims, and those start the ranks.
"""

import ipaddress
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from yarn_gpu.errors import BadInputError
from yarn_gpu.worker.launchers.programs import find_program, write_script

# mpiexec knows workers by made-up names, as two may share a node. Nothing connects to them, and
# because they are numbers nobody asks DNS about them either.
_FIRST_HOST = ipaddress.IPv4Address("127.64.0.1")
_SLURM_VARIABLES = ("SLURM_JOBID", "SLURM_NODEID", "SLURMD_NODENAME")
_SHIM_VARIABLE = "YARN_GPU_SHIM"
_RANK_COMMAND = ("/bin/sh", "-c", f'eval exec "${_SHIM_VARIABLE}"')


class Mpi:
    """Builds the commands and variables for mpiexec and its daemons, for MPICH and Open MPI."""

    def __init__(self, env: Mapping[str, str], workdir: Path, scratch: Path) -> None:
        """Raises unless the job's PATH has an mpiexec that we can drive."""
        found = find_program("mpiexec", env, workdir)
        if found is None:
            raise BadInputError(
                "`launcher: mpi` needs mpiexec, and there is none on the job's PATH. Install MPICH "
                "or Open MPI on the nodes (`pip install mpich` will do), or set PATH under `env`."
            )
        self._mpiexec = found
        # mpiexec puts worker 0's paths into each daemon's command, and every worker has its own.
        self._paths = {"@YARN_GPU_SCRATCH@": str(scratch)}
        if len(prefix := Path(found).resolve().parent.parent.parts) > 2:
            self._paths["@YARN_GPU_MPI@"] = str(Path(*prefix))
        self._scratch = scratch
        self._open_mpi_version = 0

    def identify(self, env: Mapping[str, str]) -> None:
        """Find out which MPI the job has. Only worker 0 needs to know."""
        done = subprocess.run(
            [self._mpiexec, "--version"], env=env, capture_output=True, timeout=60, check=False
        )
        said = (done.stdout + done.stderr).decode(errors="replace")
        if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", said):
            self._open_mpi_version = int(match[1])
        elif "HYDRA" not in said:
            raise BadInputError(
                f"{self._mpiexec} is neither MPICH's nor Open MPI's. Put one of those first on "
                f"the job's PATH. Asked for its version, it said: {said.strip()[:300]}"
            )

    def daemon_env(self, shim_command: Sequence[str]) -> dict[str, str]:
        return {
            _SHIM_VARIABLE: shlex.join(shim_command),
            "OMPI_MCA_orte_tmpdir_base": str(self._scratch),
            "PRTE_MCA_prte_tmpdir_base": str(self._scratch),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }

    def rank_env(self) -> dict[str, str | None]:
        """The variables for a rank. None unsets one that was meant for the daemon alone."""
        # In the scratch folder, Open MPI's shared memory is freed however the ranks end.
        parts = ("btl_sm", "btl_vader", "osc_sm", "osc_rdma")
        return {
            **{f"OMPI_MCA_{part}_backing_directory": str(self._scratch) for part in parts},
            **dict.fromkeys((_SHIM_VARIABLE, *_SLURM_VARIABLES)),
        }

    def install_agent(self, agent_command: Sequence[str]) -> None:
        """Install the agent on this worker. Open MPI's daemons look for it, but never call it."""
        # The scratch folder has a plain name, but is often mounted `noexec`.
        script = Path("mpi-agent").absolute()
        write_script(script, f'#!/bin/sh\nexec {shlex.join(agent_command)} "$@"\n')
        (self._scratch / "agent").symlink_to(script)

    def command(self, address: str, ranks: Sequence[int]) -> list[str]:
        """`ranks` has the number of ranks on each worker."""
        agent = self._scratch / "agent"
        hosts = ",".join(f"{_FIRST_HOST + index}:{count}" for index, count in enumerate(ranks))
        if self._open_mpi_version:
            flags = [*self._open_mpi_flags(agent), "--host", hosts]
        else:
            flags = ["-launcher", "rsh", "-launcher-exec", str(agent), "-rmk", "user"]
            # Without -genvnone it copies worker 0's environment, GPUs included, over every other's.
            flags += ["-localhost", address, "-genvnone", "-bind-to", "none", "-hosts", hosts]
        return [self._mpiexec, *flags, "-n", str(sum(ranks)), "-wdir", "/", *_RANK_COMMAND]

    def _open_mpi_flags(self, agent: Path) -> list[str]:
        flag, shell, runtime = "--prtemca", "ssh", "prte"
        if self._open_mpi_version < 5:
            flag, shell, runtime = "--mca", "rsh", "orte"
        settings = {
            f"plm_{shell}_agent": str(agent),
            f"plm_{shell}_no_tree_spawn": "1",
            f"plm_{shell}_num_concurrent": "100000",
            f"{runtime}_keep_fqdn_hostnames": "1",
            "plm": shell,
        }
        flags = [word for setting in settings.items() for word in (flag, *setting)]
        # A daemon that detached would leave the process group that its shim can end.
        flags.append("--leave-session-attached")
        # Other jobs share the node, and each would bind to the same first cores.
        return [*flags, "--map-by", "slot", "--bind-to", "none"]

    def daemon_request(self, agent_arguments: Sequence[str]) -> tuple[int, str]:
        """Which worker mpiexec is calling, and the shell line to run there."""
        host, *words = agent_arguments
        worker = int(ipaddress.IPv4Address(host)) - int(_FIRST_HOST)
        request = " ".join(words)
        for marker, path in self._paths.items():
            request = request.replace(path, marker)
        return worker, request

    def daemon_command(self, request: str, worker: int, *, shares_host: bool) -> list[str]:
        if shares_host:
            # Two of Open MPI's daemons with one host name confuse which ranks are neighbours, and
            # collectives hang. Only its Slurm start-up lets a daemon be told its name.
            request, found = re.subn(r'mca ess "?env"? ', "mca ess slurm ", request)
            if found:
                values = (0, 0, _FIRST_HOST + worker)
                names = zip(_SLURM_VARIABLES, values, strict=True)
                request = "".join(f"export {name}={value}; " for name, value in names) + request
        for marker, path in self._paths.items():
            request = request.replace(marker, path)
        return ["/bin/sh", "-c", request]
