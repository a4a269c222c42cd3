"""The rules between packages."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import ROOT

PACKAGES = {"common", "tim", "bridge", "input_pipeline", "anystep", "configs"}


def imports(path):
    """(module, name) for each; the name is None where the module itself is imported."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = [(alias.name, None) for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return plain + [(node.module, x.name) for node in nodes if isinstance(node, ast.ImportFrom) for x in node.names]


def allowed(path):
    package = path.relative_to(ROOT).parts[0]
    return {package, "common", "configs"} | ({"tim"} if path == ROOT / "bridge" / "anystep.py" else set())


SOURCES = [path for package in sorted(PACKAGES - {"anystep", "configs"}) for path in (ROOT / package).rglob("*.py")]


def test_imports_point_one_way():
    for path in SOURCES:
        assert {module.partition(".")[0] for module, _ in imports(path)} & PACKAGES <= allowed(path), path
    for name in "base", "fields", "limits":  # which every package reads
        assert {module.partition(".")[0] for module, _ in imports(ROOT / f"configs/{name}.py")} & PACKAGES <= {
            "configs"
        }


def test_no_package_is_reached_through_another_modules_imports():
    def origin(module, name):
        """The package that defines it."""
        file = ROOT / module.replace(".", "/")
        for path in filter(Path.exists, (file.with_suffix(".py"), file / "__init__.py")):
            for source, imported in imports(path):
                if imported == name and source.partition(".")[0] in PACKAGES:
                    return origin(source, name)
        return module.partition(".")[0]

    assert origin("bridge.anystep", "Method") == "tim"
    for path in SOURCES:
        assert {origin(module, name) for module, name in imports(path) if name} & PACKAGES <= allowed(path), path


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("anystep, anystep.cli", "jax"),
        ("tim.losses, tim.samplers, bridge.losses, bridge.samplers", "flax"),
        ("anystep.commands.sample, tim.model, bridge.model", "tensorflow torch transformers"),
        ("anystep.commands.train", "tensorflow torch transformers"),
    ],
)
def test_imports_stay_light(modules, absent):
    script = f"import sys, {modules}; print(set({absent.split()}) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "set()"
