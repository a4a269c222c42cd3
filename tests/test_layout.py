"""The rules between packages."""

import ast
import subprocess
import sys

import pytest

from tests.runs import ROOT

PACKAGES = {"common", "tim", "bridge", "input_pipeline", "anystep", "configs"}


def imported(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.partition(".")[0] for name in names + [n.module for n in nodes if isinstance(n, ast.ImportFrom)]}


@pytest.mark.parametrize("package", ["common", "tim", "bridge", "input_pipeline"])
def test_imports_point_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        allowed = {package, "common", "configs"} | ({"tim"} if path == ROOT / "bridge" / "anystep.py" else set())
        assert imported(path) & PACKAGES <= allowed, path


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("anystep.cli", "jax"),
        ("tim.losses, tim.samplers, bridge.losses, bridge.samplers", "flax"),
        ("anystep.commands.sample, tim.model, bridge.model", "tensorflow torch transformers"),
        ("anystep.commands.train", "tensorflow transformers"),  # tensorboardX imports torch where there is one
    ],
)
def test_imports_stay_light(modules, absent):
    script = f"import sys, {modules}; print(set({absent.split()}) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "set()"
