"""GPUs for NVML's real binding to find. nvml_stub.c says what each query's file holds."""

import shutil
import subprocess
from pathlib import Path

from harness import need

NOT_SUPPORTED, FORBIDDEN, LOST, RESET_REQUIRED = "error 3", "error 4", "error 15", "error 16"
BLOCK = "block"

# Each card's name and MiB as nvidia-smi shows them, and the GiB that it is sold with. The figures
# come from listings of nvidia-smi in public bug reports and guides, and were not measured here.
CARDS = {
    "T4": ("Tesla T4", 15360, 16),
    "A100-40": ("NVIDIA A100-SXM4-40GB", 40960, 40),
    "A100-80": ("NVIDIA A100-SXM4-80GB", 81920, 80),
    "H100": ("NVIDIA H100 80GB HBM3", 81559, 80),
    "H200": ("NVIDIA H200", 143771, 141),
    "L40S": ("NVIDIA L40S", 46068, 48),
}
# The same for the MIG instances of an A100 with 40 GiB.
INSTANCES = {
    "1g.5gb": ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864, 5),
    "3g.20gb": ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 20096, 20),
}


class Driver:
    def __init__(self, folder):
        need(shutil.which("cc"), "a C compiler")
        self._answers = folder / "answers"
        self._answers.mkdir(parents=True)
        source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STUB": str(self._answers)}

    def reset(self, count):
        """Replace all answers with those of `count` idle, healthy GPUs."""
        for answer in self._answers.iterdir():
            answer.unlink()
        self.set("all", count=count)
        for device in range(1, count + 1):
            self.set(device, name="H100", memory="81920 0 500", busy=0)
            self.set(device, ecc="0 0 0 0", rows="0 0 0 0")

    def plug_in(self, *cards):
        """Each is a key of CARDS, or for an A100 in MIG mode a list of keys of INSTANCES."""
        self.reset(len(cards))
        for device, card in enumerate(cards, start=1):
            name, mib, _ = CARDS[card if isinstance(card, str) else "A100-40"]
            self.set(device, name=name, memory=f"{mib} 0 0")
            if not isinstance(card, str):
                self.set(device, mig="1 1", busy=NOT_SUPPORTED, memory=FORBIDDEN)
                for instance, (name, mib, _) in enumerate(map(INSTANCES.get, card), 100 * device):
                    self.set(instance, handle=0, name=name, memory=f"{mib} 0 0")

    def set(self, device, **answers):
        for query, answer in answers.items():
            (self._answers / "next").write_text(str(answer))
            (self._answers / "next").replace(self._answers / f"{device}.{query}")
