"""A release's Python source: fetching it, and asking which names it defines. None of it is ever run."""

import ast
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".vllm-sources"


def fetch(version):
    """The folder with the wheel's .py files. It appears only once it is whole, and the wheel is not kept."""
    folder = CACHE / version
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            options = "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--ignore-requires-python"
            command = sys.executable, "-m", "pip", "download", *options, "--dest", scratch, f"vllm=={version}"
            pip = subprocess.run(command, capture_output=True, text=True, timeout=900)
            if pip.returncode:
                raise RuntimeError(f"cannot download vLLM {version}:\n{pip.stderr[-2000:]}")
            (path,), unpacked = Path(scratch).glob("*.whl"), Path(scratch, "source")
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(unpacked, [name for name in wheel.namelist() if name.endswith(".py")])
            unpacked.rename(folder)
    return folder


class Source:
    """A name is `module`, `module:Class`, or `module:Class.member`."""

    def __init__(self, folder):
        self._folder, self._modules, self._members = folder, {}, {}

    def has(self, name):
        module, _, path = name.partition(":")
        if not path:
            return self._module(module) is not None
        first, *rest = path.split(".")
        if self._module(f"{module}.{first}") is not None:  # As in `from vllm import envs`.
            return self.has(f"{module}.{first}:{'.'.join(rest)}")
        found = self._find(module, first)
        for part in rest:
            found = found and self._members_of(*found).get(part)
        return bool(found)

    def _module(self, module):
        """Its top-level names, each with the statement that binds it."""
        if module not in self._modules:
            stem = self._folder.joinpath(*module.split("."))
            path = next((each for each in (stem.with_suffix(".py"), stem / "__init__.py") if each.exists()), None)
            self._modules[module] = path and dict(_bindings(ast.parse(path.read_bytes()).body))
        return self._modules[module]

    def _find(self, module, name):
        """The module and statement that define a top-level name, following imports within the release."""
        node = (self._module(module) or {}).get(name)
        if isinstance(node, ast.ImportFrom) and not node.level and self._module(node.module) is not None:
            original = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
            return self._find(node.module, original)
        return node and (module, node)

    def _members_of(self, module, node):
        """What the class or a base of it declares, or assigns on `self`."""
        if not isinstance(node, ast.ClassDef):
            return {}
        if node not in self._members:
            members = {}
            for base in reversed(node.bases):
                if isinstance(base, ast.Name) and (found := self._find(module, base.id)):
                    members |= self._members_of(*found)
            for each in ast.walk(node):
                is_assigned = isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
                if is_assigned and getattr(each.value, "id", None) == "self":
                    members[each.attr] = module, each
            self._members[node] = members | {name: (module, each) for name, each in _bindings(node.body)}
        return self._members[node]


def _bindings(body):
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((target.id, node) for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.If | ast.Try):
            yield from _bindings([*node.orelse, *node.body])
