"""Runs a benchmark at its tiny size. Tests assert on what it found, and never on a time."""

import json
import subprocess
import sys
from xml.etree import ElementTree

from harness import BIN, ROOT

FOLDER = ROOT / "benchmarks"
# At the end, since its simulation.py would hide the tests' package.
sys.path.append(str(FOLDER))


def run(name, *args, code=0):
    command = [BIN / "python", FOLDER / f"{name}.py", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def tiny(name, out, *args, plot=True):
    run(name, "--tiny", "--out", out, *args)
    return result(name, out, plot=plot)


def result(name, out, *, plot=True):
    found = json.loads((out / f"{name}.json").read_text())
    assert (found["format"], found["benchmark"]) == (1, name)
    assert found["hardware"]["cores"] > 0
    if plot:
        assert ElementTree.parse(out / f"{name}.svg").getroot().tag.endswith("svg")
    return found


def medians(found, measure):
    return {name: figures["median"] for name, figures in found["measures"][measure].items()}
