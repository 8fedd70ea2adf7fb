"""The common ways for a rank to die, each with its cause in plain words and the next step."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# The first that matches a line wins. `{}` is what the pattern's group caught.
_SYMPTOMS = [
    # Our own errors say what to do, but a launcher's report may follow and hide them.
    (
        r"RuntimeError: ((?:The job's \d+ \w+ would|Ranks \d+ and \d+ saved different) .{1,500})",
        "{}",
    ),
    (
        r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
        r"|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
        r"|Cuda failure.{0,5} 'out of memory'|cudaSuccess \(2 vs\. 0\)"
        r"|OOM when allocating tensor.*device:GPU|RESOURCE_EXHAUSTED: Out of memory"
        r"|cupy\.cuda\.memory\.OutOfMemoryError",
        "Its GPU ran out of memory. Use a smaller batch, or ask for larger GPUs with "
        "resources.min_gpu_memory.",
    ),
    (
        r"insufficient shared memory|out of shared memory|unable to (?:write to file|allocate "
        r"shared memory)[^<]*</torch_|/dev/shm.*No space left|No space left.*/dev/shm",
        "The node's shared memory is full. Use fewer data-loader workers, or ask the operator for "
        "a larger /dev/shm.",
    ),
    (
        r"ibv_(?:reg_mr|create_[cq][qp]).{0,80}Cannot allocate memory|to ibv_reg_mr\w* failed$"
        r"|set max locked memory",
        "It could not lock memory for InfiniBand or RoCE. Ask the operator to lift the nodes' "
        "limit on locked memory, as `yarn-gpu doctor --test-gang` explains. Until then, "
        "NCCL_IB_DISABLE=1 in env makes NCCL use TCP, which is slower.",
    ),
    (
        r"Disk quota exceeded|(?:DS|NS)QuotaExceededException",
        "A disk quota is used up. Delete files, or ask for a larger quota.",
    ),
    (
        r"No space left on device|PytorchStreamWriter failed writing file",
        "A disk is full. Free space where it writes; its working folder is on the node's own disk.",
    ),
    (
        r"^MemoryError|_ArrayMemoryError|std::bad_alloc|DefaultCPUAllocator: (?:can't|not enough)",
        "It could not get the main memory that it asked for. Load less at once, or raise "
        "resources.memory.",
    ),
    (
        r"Unable to load lib(?:hdfs|jvm)",
        "pyarrow cannot reach HDFS, because the node lacks libhdfs. Add the packages hdfs-native "
        "and fsspec to the job's runtime, and it will use those.",
    ),
    (
        r"No module named '?([\w.]{1,100})",
        "Its Python has no module {}. Add it to the job's runtime, or if it is your own code, "
        "check that it is in the workdir.",
    ),
    (
        r"([\w.+-]{1,100}): cannot open shared object file",
        "The library {} is not on the node. Add it to the job's runtime, or set LD_LIBRARY_PATH "
        "in env.",
    ),
    (
        r"can't open file '(?:[^']*/work/)?([^']{1,200})': \[Errno 2\]",
        "There is no file {}. Check that it is in the workdir.",
    ),
    (
        r"\$'[^']*\\r': command not found|\\r['\u2019]: No such file|\^M: bad interpreter",
        "A script has Windows line ends. Save it with LF line ends, or run dos2unix on it.",
    ),
    (
        r"cannot execute: required file not found|bad interpreter",
        "A script's first line names an interpreter that is not on the node, or has a Windows "
        "line end. Correct that line.",
    ),
    (
        r"driver version is insufficient|NVIDIA driver on your system is too old",
        "The node's NVIDIA driver is too old for the job's CUDA. Use a build for an older CUDA.",
    ),
    # A node whose own libraries do not match its driver fails NVML's check before any rank starts.
    (
        r"unsupported display driver / cuda driver combination|CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
        r"|forward compatibility was attempted",
        "It loaded a libcuda that does not match the node's driver. Take that library, or CUDA's "
        "compat folder, out of the job's image, environment or LD_LIBRARY_PATH.",
    ),
    (
        r"no kernel image is available",
        "The job's code was not built for this model of GPU. Use a build that is, or choose "
        "another with resources.gpu_model.",
    ),
    (
        r"Cuda failure (?:101 )?'invalid device ordinal'",
        "NCCL could not reach the GPU of another rank on its node. Use one worker for each node, "
        "or set NCCL_P2P_DISABLE=1 in env.",
    ),
    (
        r"invalid device ordinal|No CUDA GPUs are available|no CUDA-capable device is detected",
        "It asked for a GPU that it does not have. Check resources.gpus, and choose the device by "
        "LOCAL_RANK.",
    ),
    (
        r"invalid literal for int\(\) with base 10: '(?:GPU|MIG)-",
        "It expects numbers in CUDA_VISIBLE_DEVICES, which has UUIDs. Start its Python with "
        "CUDA_VISIBLE_DEVICES=0,1 or the like, which counts the worker's own GPUs.",
    ),
    (
        r"Too many open files",
        "It has too many files open. Start the command with `ulimit -n hard;`, or use fewer "
        "data-loader workers.",
    ),
]
# Shells keep these codes for a command that they cannot run.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
_UNRUNNABLE = re.compile(
    r"(?:^|: )([^:]{1,200}): "
    r"(?:(?:command )?not found|No such file or directory|Permission denied)$"
)
_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)?[\w.]+(?:Error|Exception)(?::|$)")
# These only pass on a child's failure, which was printed before them.
_RELAYED = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")
_NEAR_THE_END = 20
# How programs and libraries say that a file is missing.
_MISSING = re.compile(
    r"no such|not ?found|no module|not exist|n't exist|missing|not a (?:valid|local|file|dir)"
    r"|(?:cannot|can't|could ?n[o']t|unable to|failed to) (?:open|find|read|load|stat|import)"
    r"|error opening|nonexistent",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""(?=['"`\u2018]([^'"`\u2019]{1,300})['"`\u2019])""")
_WORD = re.compile(r"""[^\s'"`:,;=()\[\]<>]+""")
_MODULE = re.compile(
    r"No module named '?([\w.]+)|cannot import name '(\w+)' from (?:\w+ )*'([\w.]+)'"
)
_MODULE_SUFFIX = re.compile(r"\.py$|(?:\.[\w-]+)?\.so$")


def diagnose(code: int | None, lines: Sequence[str]) -> str:
    """Advice based on a rank's exit code and recent output, or "" if they show nothing known."""
    advice = (_advice_for(code, line) for line in closing_lines(lines))
    return next(filter(None, advice), "")


def left_out_advice(lines: Sequence[str], left_out: Mapping[str, str], workdir: Path) -> str:
    """Advice for a rank that missed a file which the snapshot left out, or ""."""
    absent = [name for name in left_out if not os.path.lexists(workdir / name)]
    for line in closing_lines(lines):
        if _MISSING.search(line) and (name := _missed_in(line[:2000], absent, workdir)):
            fix = "If the job needs it, list it under `include`, and submit again."
            if "environment" in left_out[name].partition("/")[0]:
                fix = "If the job needs it, name it under `runtime`, and submit again."
            return f"{name} was left out of the snapshot, since it {left_out[name]}. {fix}"
    return ""


def _missed_in(line: str, names: Sequence[str], workdir: Path) -> str | None:
    if module := _MODULE.search(line):
        path = (module[1] or f"{module[3]}.{module[2]}").replace(".", "/")
        # Any folder may be on Python's path.
        found = (name for name in names if f"/{_MODULE_SUFFIX.sub('', name)}".endswith(f"/{path}"))
        return next(found, None)
    for folder in (workdir, workdir.resolve()):
        line = line.replace(f"{folder}/", "./")
    # A plain word counts only where a name would stand, since "data" may be prose.
    words = [
        match[0].rstrip(".")
        for match in _WORD.finditer(line)
        if re.search(r"\w[./]|[./]\w", match[0]) or line.startswith(":", match.end())
    ]
    paths = [posixpath.normpath(text) for text in (*_QUOTED.findall(line), *words)]
    paths = [re.sub(r"^(\.\./)+", "", path) for path in paths if not path.startswith("/")]
    for name in names:
        if any(f"{path}/".startswith(f"{name}/") for path in paths):
            return name
    # The command may have changed to another folder.
    return next((name for name in names for path in paths if name.endswith(f"/{path}")), None)


def closing_lines(lines: Sequence[str]) -> Iterator[str]:
    """The lines that may tell why a rank died, the last first."""
    reach = _NEAR_THE_END
    for distance, line in enumerate(reversed(lines)):
        if distance >= reach:
            break
        yield line
        if _RELAYED.search(line):
            reach = len(lines)
        elif _EXCEPTION.match(line):
            # The rank died of this exception, and survived whatever it printed earlier.
            break
        elif line.startswith(("frame #", " ", "\t")):
            # A long stack may follow the error.
            reach += 1


def _advice_for(code: int | None, line: str) -> str:
    for pattern, advice in _SYMPTOMS:
        if match := re.search(pattern, line):
            return advice.format(*match.groups())
    if code not in (_NOT_FOUND, _NOT_EXECUTABLE) or not (match := _UNRUNNABLE.search(line)):
        return ""
    if code == _NOT_EXECUTABLE:
        return f"{match[1]} cannot be run. Make it executable with chmod +x, and submit again."
    if "/" in match[1]:
        return (
            f"The command {match[1]} was not found. Check that it is in the workdir or on every "
            "node. If it is a script, check its first line and that it has no Windows line ends."
        )
    return (
        f"The command {match[1]} was not found. Nodes do not have your PATH: give the job a "
        "runtime, set PATH in env, or write the full path."
    )
