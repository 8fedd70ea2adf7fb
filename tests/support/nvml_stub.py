"""GPUs for NVML's real binding to find. nvml_stub.c says what each query's file holds."""

import shutil
import subprocess
from pathlib import Path

from harness import need

NOT_SUPPORTED, FORBIDDEN, LOST, RESET_REQUIRED = "error 3", "error 4", "error 15", "error 16"
BLOCK = "block"


class Driver:
    def __init__(self, folder):
        need(shutil.which("cc"), "a C compiler")
        self._answers = folder / "answers"
        self._answers.mkdir(parents=True)
        source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STUB": str(self._answers)}

    def reset(self, count):
        """To so many idle, healthy GPUs."""
        for answer in self._answers.iterdir():
            answer.unlink()
        self.set("all", count=count)
        for device in range(1, count + 1):
            self.set(device, name=100, memory="81920 0 500", busy=0, ecc="0 0 0 0", rows="0 0 0 0")

    def set(self, device, **answers):
        for query, answer in answers.items():
            (self._answers / "next").write_text(str(answer))
            (self._answers / "next").replace(self._answers / f"{device}.{query}")
