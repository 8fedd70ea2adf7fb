"""Keeps a job's Pythons on its own GPUs when they put numbers into CUDA_VISIBLE_DEVICES.

Scripts and launchers write such numbers as if the machine were theirs. Here a number counts the
worker's own GPUs from 0. `os.environ` shows numbers, which their writers expect to read back, but
CUDA reads the process's real environment, and that always has UUIDs.

sitecustomize.py imports this in every Python of a rank, so it stays light.
"""

import os
import sys

from _yarn_gpu_import_hook import call_after_import  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CUDA = "CUDA_VISIBLE_DEVICES"
# Once it is set, `os.environ` shows the numbers that NVML gives the GPUs.
_SHOWS_NVML_NUMBERS = "YARN_GPU_NVML_NUMBERS"
# worker/setup/variables.py writes each GPU as NVML's number, "=" and the UUID.
_PAIRS = [pair.split("=") for pair in os.environ["YARN_GPU_OWN_DEVICES"].split(",") if pair]
_NVML_NUMBERS = [int(number) for number, _ in _PAIRS]
_UUIDS = [uuid for _, uuid in _PAIRS]


def _positions(text: str) -> "list[int] | None":
    """Which of the worker's GPUs a list means. None if it starts with no number and no own UUID."""
    words = [word.strip() for word in text.split(",")]
    if set(words) <= set(_UUIDS):
        return [_UUIDS.index(word) for word in words]
    numbers = []
    for word in words:
        # For CUDA too, the list ends at such an entry as -1.
        if not word.isdecimal():
            break
        numbers.append(int(word))
    if not numbers:
        return None
    count = len(_UUIDS)
    if set(numbers) <= set(_NVML_NUMBERS) and (
        max(numbers) >= count or _SHOWS_NVML_NUMBERS in os.environ
    ):
        return [_NVML_NUMBERS.index(number) for number in numbers]
    # A list such as "4,5" was written for a larger machine.
    wrapped = [number % count for number in numbers] if count else []
    return wrapped if len(set(wrapped)) == len(wrapped) else list(range(count))[: len(numbers)]


def _visible() -> "list[int]":
    return _positions(os.environ.get(_CUDA, ",".join(_UUIDS))) or []


def _joined(values: "Any", positions: "list[int]") -> str:
    return ",".join([str(values[position]) for position in positions])


class _Environ(os._Environ):  # type: ignore[type-arg]
    def __setitem__(self, name: str, value: str) -> None:
        super().__setitem__(name, value)
        positions = _positions(value) if name == _CUDA else None
        if positions is None:
            return
        uuids = _joined(_UUIDS, positions)
        if _SHOWS_NVML_NUMBERS in self:
            super().__setitem__(name, _joined(_NVML_NUMBERS, positions))
        elif value != uuids:
            super().__setitem__(name, ",".join(map(str, positions)))
        os.putenv(name, uuids)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if name == _CUDA:
            os.putenv(name, ",".join(_UUIDS))

    def clear(self) -> None:
        # From Python 3.15 on, this does not delete the variables one by one.
        super().clear()
        os.putenv(_CUDA, ",".join(_UUIDS))


def _show_nvml_numbers(_module: "Any") -> None:
    """vLLM takes each entry for a number, and asks NVML about the GPU that has it."""
    if positions := _visible():
        os.environ[_SHOWS_NVML_NUMBERS] = "1"
        os.environ[_CUDA] = _joined(_UUIDS, positions)


def _show_positions() -> None:
    """DeepSpeed's launcher takes each entry for a number, and with flags it counts from 0."""
    positions = _visible()
    os.environ.pop(_SHOWS_NVML_NUMBERS, None)
    os.environ[_CUDA] = ",".join(map(str, positions))


def _patch_deepspeed_constants(module: "Any") -> None:
    # Two jobs on one node would otherwise meet on DeepSpeed's fixed port.
    if os.environ.get("MASTER_PORT", "").isdecimal():
        module.TORCH_DISTRIBUTED_DEFAULT_PORT = int(os.environ["MASTER_PORT"])
    # Under `python -m`, the launcher runs without being imported.
    if "deepspeed.launcher.runner" in getattr(sys, "orig_argv", ()):
        _show_positions()


def _patch_deepspeed_launcher(module: "Any") -> None:
    original = module.main

    def main(*args: "Any", **kwargs: "Any") -> "Any":
        _show_positions()
        return original(*args, **kwargs)

    module.main = main


def _patch_deepspeed_accelerator(module: "Any") -> None:
    accelerator = module.CUDA_Accelerator
    device_count = accelerator.device_count

    def prepare_ranks(_self: "Any", env: "dict[str, str]", numbers: "list[int]") -> None:
        # With --no_python, no Python may follow to translate numbers.
        env[_CUDA] = _joined(_UUIDS, _positions(",".join(map(str, numbers))) or [])
        threads = env.get("YARN_GPU_DEFAULT_THREADS")
        if threads and env.get("OMP_NUM_THREADS") == threads:
            env["OMP_NUM_THREADS"] = str(max(1, int(threads) // len(numbers)))

    accelerator.set_visible_devices_envs = prepare_ranks
    # The launcher removes the variable, after which torch counts all the node's GPUs.
    accelerator.device_count = lambda self: min(device_count(self), len(_UUIDS))
    accelerator._get_nvml_gpu_id = lambda _self, device: _NVML_NUMBERS[_visible()[device]]


os.environ.__class__ = _Environ
os.environ[_CUDA] = os.environ.get(_CUDA, ",".join(_UUIDS))
call_after_import(
    {
        # vLLM imports this module first, and may look at its GPUs before its own import ends.
        "vllm.envs": _show_nvml_numbers,
        "deepspeed.constants": _patch_deepspeed_constants,
        "deepspeed.launcher.runner": _patch_deepspeed_launcher,
        "deepspeed.accelerator.cuda_accelerator": _patch_deepspeed_accelerator,
    }
)
