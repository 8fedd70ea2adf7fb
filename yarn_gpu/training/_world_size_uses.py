"""Finds where a script computes with the world size, by reading its source.

A script may scale its learning rate by the world size, or divide its batch by it. It does so before
an adapter is involved, and the result does not show where it came from. To print the world size, to
compare it or to pass it on does not count.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_NAMES = ("world_size", "WORLD_SIZE", "NNODES", "get_world_size", "Get_size", "num_processes")
# The length of what these return depends on the world size.
_SHARDING = ("DistributedSampler", "get_train_dataloader")
# What these return depends on the world size if one of their arguments does.
_PASSING_ON = ("int", "float", "max", "min", "round", "ceil", "sqrt", "get", "getenv", "DataLoader")
_SCALING = (ast.Mult, ast.Div, ast.FloorDiv, ast.Pow)
_COMPUTES_LOSS = re.compile("training_step|forward|loss")
_ONLY_MEASURES = re.compile("val|test|predict|metric|epoch|log(?!it)")


class Uses(NamedTuple):
    """Each is the first place of its kind, such as "train.py, line 12", or "" if there is none."""

    anywhere: str = ""
    # The loss depends on the number of ranks, or on tensors that are gathered from all of them.
    in_loss: str = ""
    # An argument named `global_batch` depends on it.
    in_global_batch: str = ""


def world_size_uses() -> Uses:
    found = [_uses_in(file) for file in _script_files()]
    return Uses(*(next(filter(None, places), "") for places in zip(*found)))


def script_mentions(word: str) -> bool:
    """Whether the word is in the script's source or its arguments."""
    in_source = any(word.encode() in _source(file) for file in _script_files())
    return in_source or word in " ".join(sys.argv).replace("-", "_")


def _script_files() -> list[Path]:
    """The main module, and the imported modules that lie beside it or in the working folder."""
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    names = {vars(each).get("__file__") for each in modules if not _is_ours(each)}
    main = getattr(sys.modules["__main__"], "__file__", None) or "main.py"
    roots = (
        os.path.join(os.getcwd(), ""),
        os.path.join(os.path.dirname(os.path.abspath(main)), ""),
    )
    paths = (os.path.abspath(name) for name in names if isinstance(name, str))
    own = (path for path in paths if path.startswith(roots) and path.endswith(".py"))
    return sorted(Path(path) for path in own if not re.search(r"/lib(64)?/python3", path))


def _is_ours(module: ModuleType) -> bool:
    return str(vars(module).get("__name__")).startswith(("yarn_gpu", "_yarn_gpu"))


def _source(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""


@functools.lru_cache(maxsize=None)
def _uses_in(file: Path) -> Uses:
    try:
        with warnings.catch_warnings():
            # Python has warned of this file's odd escapes already, when it imported the file.
            warnings.simplefilter("ignore")
            tree = ast.parse(_source(file))
    except (SyntaxError, ValueError):
        return Uses()
    return uses_in_tree(tree, file.name)


def uses_in_tree(tree: ast.AST, file_name: str) -> Uses:
    nodes = list(ast.walk(tree))
    names = _dependent_names(nodes)
    anywhere = [node for node in nodes if _scales(node, names)]
    in_loss: list[ast.AST] = []
    for function in nodes:
        if isinstance(function, ast.FunctionDef):
            inside = list(ast.walk(function))
            if _COMPUTES_LOSS.search(function.name):
                in_loss += [node for node in inside if _scales(node, names)]
            if not _ONLY_MEASURES.search(function.name):
                in_loss += filter(_gathers, inside)
    keywords = (node for node in nodes if isinstance(node, ast.keyword))
    batches = [k.value for k in keywords if k.arg == "global_batch" and _depends(k.value, names)]
    lines = ([vars(node)["lineno"] for node in each] for each in (anywhere, in_loss, batches))
    return Uses(*(f"{file_name}, line {min(each)}" if each else "" for each in lines))


def _dependent_names(nodes: list[ast.AST]) -> set[str]:
    """The variables and attributes that are assigned the world size, or something made from it."""
    assigned: list[tuple[ast.AST, ast.AST | None]] = []
    for node in nodes:
        if isinstance(node, (ast.AnnAssign, ast.AugAssign)):
            assigned.append((node.target, node.value))
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    assigned += zip(target.elts, node.value.elts)
                else:
                    assigned.append((target, node.value))
    names = set(_NAMES)
    while new := {_name(to) for to, value in assigned if _depends(value, names)} - names - {""}:
        names |= new
    return names


def _depends(node: ast.AST | None, names: set[str]) -> bool:
    if isinstance(node, ast.Constant):
        return node.value in ("WORLD_SIZE", "NNODES")
    if isinstance(node, ast.Call):
        function, arguments = _name(node.func), [*node.args, *(k.value for k in node.keywords)]
        passes_on = function in _PASSING_ON and any(_depends(each, names) for each in arguments)
        return passes_on or function in (*_NAMES, *_SHARDING)
    if isinstance(node, ast.Attribute) and node.attr == "num_nodes":
        # Graphs have an attribute of that name too.
        return _name(node.value) == "trainer"
    if isinstance(node, (ast.Name, ast.Attribute)):
        return _name(node) in names
    if isinstance(node, ast.IfExp):
        return _depends(node.body, names) or _depends(node.orelse, names)
    # Python 3.8 wraps a subscript's key in a node of its own.
    is_compound = type(node).__name__ in ("BinOp", "BoolOp", "Subscript", "Index")
    parts = ast.iter_child_nodes(node) if node and is_compound else ()
    return any(_depends(part, names) for part in parts)


def _scales(node: ast.AST, names: set[str]) -> bool:
    if isinstance(node, ast.Call):
        return _name(node.func) == "len" and any(_depends(each, names) for each in node.args)
    if isinstance(node, ast.AugAssign):
        return isinstance(node.op, _SCALING) and _depends(node.value, names)
    return isinstance(node, ast.BinOp) and isinstance(node.op, _SCALING) and _depends(node, names)


def _gathers(node: ast.AST) -> bool:
    name = _name(node.func) if isinstance(node, ast.Call) else ""
    return name in ("all_gather", "all_gather_into_tensor")


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""
