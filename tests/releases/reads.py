"""Finding every name that the adapter reads, from the adapter's own source, so that no list can fall behind it."""

import ast
import re
from pathlib import Path

import slotwise.vllm.adapter
from tests.releases import names

ADAPTER = Path(slotwise.vllm.adapter.__file__).parent
_BY_STRING = {"getattr", "hasattr", "setattr", "_watch"}  # Each takes an object and the name of an attribute.
_INDIRECT = {"attrgetter", "methodcaller", "vars", "import_module", "__import__", "eval"}
_OF_BUILTINS = {name for kind in (type, dict, list, set, str) for name in dir(kind)} | names.NOT_THE_ENGINES_MEMBERS
_CLASS_NAME = re.compile(r"[A-Z]\w*[a-z]\w*")


def adapter_reads(folder=ADAPTER):
    """Each engine name with a place that reads it, and the reads that names.py cannot account for."""
    found, unknown = {}, []
    for path in sorted(folder.rglob("*.py")):
        scan = _Scan(path)
        found |= scan.found
        unknown += scan.unknown
    return found, unknown


def imports_elsewhere():
    """What the files beside the adapter import from vLLM, such as base classes. Every release must have these."""
    return {
        f"{node.module}:{alias.name}": f"{path.parent.name}/{path.name}:{node.lineno}"
        for path in files_elsewhere()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and re.match(r"vllm\b", node.module)
        for alias in node.names
    }


def files_elsewhere():
    return [path for path in ADAPTER.parent.rglob("*.py") if ADAPTER not in path.parents]


class _Scan(ast.NodeVisitor):
    def __init__(self, path):
        self.found, self.unknown = {}, []
        self._file, self._function = path.name, None
        self._imported, self._others = (
            {},
            {"self", *names.NOT_THE_ENGINES_HOLDERS},
        )  # Names that come from vLLM, and names that do not.
        self.visit(ast.parse(path.read_text()))

    def visit_Import(self, node):
        for alias in node.names:
            self._import(node, alias.asname or alias.name.split(".")[0], alias.name)

    def visit_ImportFrom(self, node):
        for alias in node.names:
            self._import(node, alias.asname or alias.name, f"{node.module}:{alias.name}")

    def visit_FunctionDef(self, node):
        outer, self._function = self._function, self._function or node.name
        self.generic_visit(node)
        self._function = outer

    def visit_Attribute(self, node):
        self._read(node, node.value, node.attr)
        self.generic_visit(node)

    def visit_Constant(self, node):
        if isinstance(node.value, str) and _CLASS_NAME.fullmatch(node.value):
            if node.value in names.CLASSES:
                self._add(node, names.CLASSES[node.value])
            else:
                self._refuse(node, f"{node.value!r} looks like a class, and is not in CLASSES")

    def visit_Compare(self, node):
        fields = node.comparators[0]
        if getattr(fields, "attr", None) == "__dataclass_fields__" and isinstance(node.left, ast.Constant):
            self._read(node, fields.value, node.left.value)
        else:
            self.generic_visit(node)

    def visit_Call(self, node):
        callee = _last_word(node.func)
        if callee in _BY_STRING and isinstance(node.args[1], ast.Constant):
            self._read(node, node.args[0], node.args[1].value)
        elif callee in _BY_STRING | _INDIRECT:
            self._read_indirectly(node)
        elif callee in self._imported and callee[0].isupper():  # The keywords of a dataclass are its fields.
            for keyword in node.keywords:
                self._read(node, node.func, keyword.arg) if keyword.arg else self._read_indirectly(node)
        self.generic_visit(node)

    def _import(self, node, local, name):
        if re.match(r"vllm\b", name):
            self._imported[local] = name
            self._add(node, name)
        else:
            self._others.add(local)

    def _read(self, node, holder, member):
        word = _last_word(holder)
        if f"{word}.{member}" in names.NOT_THE_ENGINES:
            return
        owners = names.OWNERS.get(f"{word}.{member}") or names.OWNERS.get(word) or self._imported.get(word)
        if owners and member not in ("__name__", "__mro__"):
            for owner in [owners] if isinstance(owners, str) else owners:
                self._add(node, names.member(owner, member))
        elif not (member in _OF_BUILTINS or word in self._others):
            self._refuse(node, f"{word}.{member} is in neither OWNERS nor NOT_THE_ENGINES")

    def _read_indirectly(self, node):
        if (place := f"{self._file}:{self._function}") not in names.INDIRECT:
            self._refuse(node, f"{ast.unparse(node)} hides the names that it uses, and {place} is not in INDIRECT")
        for name in names.INDIRECT.get(place, ()):
            self._add(node, name)

    def _add(self, node, name):
        self.found.setdefault(name, f"adapter/{self._file}:{node.lineno}")

    def _refuse(self, node, problem):
        self.unknown.append(f"{self._file}:{node.lineno}: {problem}")


def _last_word(node):
    """What an expression is called: `b` for `a.b`. Anything but a variable or an attribute is spelled out."""
    return getattr(node, "id", None) or getattr(node, "attr", None) or ast.unparse(node)
