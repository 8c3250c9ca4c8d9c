"""Rust's imports run one way. `lint-imports` holds Python to the same."""

import graphlib
import re
from pathlib import Path

import pytest

CRATES = Path(__file__).resolve().parents[2] / "crates"
RELATIVE = ("crate", "super", "self")
LAYERS = [
    {"api"},
    {"quick"},
    {"compiled", "engine", "drjit"},
    *({name} for name in ["op", "call", "reach", "tree", "framework", "array", "trace", "py"]),
]


def expand(tree):
    """`a::{b, c::{self, d}}` as three paths."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if group is None:
        return [path.removesuffix("::self").split("::") for path in tree.split(",") if path]
    paths = ",".join(group[1] + name for name in group[2].split(",") if name)
    return expand(tree[: group.start()] + paths + tree[group.end() :])


class Crate:
    def __init__(self, name):
        root = CRATES / name / "src"
        self.code = {}
        for file in root.rglob("*.rs"):
            module = file.relative_to(root).with_suffix("").parts
            code = re.sub(r"//.*", "", file.read_text()).partition("#[cfg(test)]")[0]
            self.code[module[:-1] if module[-1] in ("mod", "lib") else module] = code

    def used_paths(self, module, visibility):
        trees = re.findall(rf"(?m)^ *{visibility}use ([^;]*);", self.code[module])
        return [path for tree in trees for path in expand(re.sub(r"\s| as \w+", "", tree))]

    def definer(self, module, path):
        """The module that defines what `path` names in `module`, through any re-exports."""
        for name in path:
            if name in RELATIVE:
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in self.code:
                module = (*module, name)
            else:
                exports = [p for p in self.used_paths(module, r"pub\S* ") if p[-1] == name]
                own = [p for p in exports if p[0] in RELATIVE or (*module, p[0]) in self.code]
                return self.definer(module, own[0]) if own else module
        return module

    def imports(self):
        graph = {}
        for module, code in self.code.items():
            body = re.sub(r"(?m)^ *(pub\S* )?use [^;]*;", "", code)
            inline = [path.split("::") for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", body)]
            paths = [*self.used_paths(module, ""), *inline]
            own = (path for path in paths if path[0] in RELATIVE)
            graph[module] = {self.definer(module, path) for path in own} - {module}
        return graph


@pytest.mark.parametrize("crate", ["tape", "adapter", "python"])
def test_no_files_form_a_circle(crate):
    graph = Crate(crate).imports()
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_each_layer_uses_only_those_under_it():
    depth = {name: i for i, names in enumerate(LAYERS) for name in names}
    upward = [
        (module, used)
        for module, imports in Crate("python").imports().items()
        for used in imports
        if used and used[0] != module[0] and depth[used[0]] <= depth[module[0]]
    ]
    assert not upward


def test_python_enters_through_the_api_alone():
    code = Crate("python").code
    entered = {module[0] for module in code if re.search(r"#\[py(methods|function)", code[module])}
    assert entered == {"api"}
