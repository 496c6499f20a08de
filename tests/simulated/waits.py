"""Finds every call in the engine that waits for a stream or an update thread, and takes one out for a while."""

import ast
import functools
import importlib
import inspect
import re
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import lightning_zero

_ROOT = Path(lightning_zero.__file__).parent
# A plain `wait` on anything but a device is for gloo or for a thread's signal.
_WAITING = re.compile(r"(device\.wait|\.(a?wait_\w+|synchronize|result))$")


class Wait(NamedTuple):
    module: str
    function: str
    call: str
    repeat: int  # of the same call in the same function

    def __str__(self):
        return f"{self.function}: {self.call}" + "'" * self.repeat


def _is_wait(node):
    if not isinstance(node, ast.Call):
        return False
    callees = [node.func.body, node.func.orelse] if isinstance(node.func, ast.IfExp) else [node.func]
    names = {ast.unparse(callee) for callee in callees}
    # `checkpoint/test_async.py` needs each wait for the checkpoint writer's copy.
    return any(_WAITING.search(name) and not name.endswith(".await_readers") for name in names)


def _functions(scope, prefix=""):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node


def _calls(module, tree):
    repeats = Counter()
    for function, definition in _functions(tree):
        for node in filter(_is_wait, ast.walk(definition)):
            key = function, ast.unparse(node)
            yield Wait(module, *key, repeats[key]), node
            repeats[key] += 1


def all_waits():
    """Not those of the checkpoint writer, the timers, or `CudaDevice`, which the simulated device stands in for."""
    files = [file for part in ("engine", "optim", "runtime", "sharding") for file in (_ROOT / part).glob("*.py")]
    waits = []
    for file in sorted({*files, *_ROOT.glob("*.py")} - {_ROOT / "runtime/device.py", _ROOT / "runtime/profiling.py"}):
        module = ".".join(file.relative_to(_ROOT.parent).with_suffix("").parts)
        waits += [wait for wait, _ in _calls(module, ast.parse(file.read_text()))]
    return waits


def _code_named(code, name):
    inner = (_code_named(each, name) for each in code.co_consts if inspect.iscode(each))
    return code if code.co_qualname == name else next(filter(None, inner), None)


@contextmanager
def without(wait):
    module = importlib.import_module(wait.module)
    tree = ast.parse(inspect.getsource(module))
    call = dict(_calls(wait.module, tree))[wait]
    call.func, call.args, call.keywords = ast.Name("bool", ast.Load()), [], []
    function = functools.reduce(getattr, wait.function.split("."), module)
    function = inspect.unwrap(getattr(function, "fget", function))
    intact = function.__code__
    function.__code__ = _code_named(compile(ast.fix_missing_locations(tree), module.__file__, "exec"), wait.function)
    try:
        yield
    finally:
        function.__code__ = intact
