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
    # Where YARN says why it ended the container.
    reason: EndReason.ValueType = END_REASON_UNSPECIFIED
    # Its node saw the process end. YARN also writes off containers that are still running.
    confirmed: bool = True
    # The Python that it lacked, if it turns out never to have made contact.
    missing_python: str = ""
    # YARN fetched an archive for it, and could not unpack that.
    bad_archive: bool = False
