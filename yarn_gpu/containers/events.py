"""What a backend tells a master about its containers."""

from dataclasses import dataclass

from yarn_gpu.v1.job_pb2 import END_REASON_UNSPECIFIED, EndReason


@dataclass(frozen=True)
class ContainerGranted:
    worker: int


@dataclass(frozen=True)
class ContainerExited:
    worker: int
    diagnostics: str
    # This is set only if YARN says why it ended the container.
    reason: EndReason.ValueType = END_REASON_UNSPECIFIED
    # The node saw the process end. YARN also reports containers as lost that are still running.
    confirmed: bool = True
    # The Python that the container lacked. It counts only if the worker never made contact.
    missing_python: str = ""
    # YARN fetched an archive for the container, and could not unpack it.
    bad_archive: bool = False
