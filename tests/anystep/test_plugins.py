"""Plugins, in real processes, since a table keeps what was added to it."""

import json
import os

import pytest

from tests import runs

PLUGIN = """
from functools import partial
import pathlib
import optax
from common.training.optimizers import OPTIMIZERS
from tim.transports import TRANSPORTS, on_unit_clock

pathlib.Path(__file__).with_suffix(".ran").touch()
TRANSPORTS["cubic"] = partial(on_unit_clock, lambda t: (1 - t**3, t**3, -1, 1))
OPTIMIZERS["sgd"] = lambda momentum=0.9: optax.sgd(1.0, momentum)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "mine.py").write_text(f"import neighbour{PLUGIN}")
    (folder / "neighbour.py").touch()
    flags = runs.flags("tim_digits", "run", transport="cubic", optimizer="sgd", steps=2)
    runs.finish(runs.start([*flags, "--plugins=mine.py"], cwd=folder))
    return folder


def test_a_run_stores_its_plugins_and_their_arguments(trained):
    stored = json.loads((trained / "run/config.json").read_text())
    assert stored["plugins"] == {"transport.cubic": "mine.py", "optimizer.sgd": "mine.py"}
    assert (stored["config"]["transport"], stored["config"]["optimizer"]) == (
        "cubic(mean=-0.4, std=1.0)",
        "sgd(momentum=0.9)",
    )


@pytest.mark.parametrize("command", ["sample --out=x.png", "evaluate", "export --out=x", "train --config.steps=3"])
def test_a_run_names_its_plugin_and_never_runs_it(command, trained, anystep, capsys, monkeypatch):
    monkeypatch.chdir(trained)
    (trained / "mine.ran").unlink(missing_ok=True)
    assert anystep(*command.split(), "--workdir=run") == 2
    said = capsys.readouterr().err
    assert "'mine.py'" in said and "--plugins=" in said and not (trained / "mine.ran").exists()


def test_an_installed_package_needs_no_flag_and_an_export_needs_only_what_samples(trained, monkeypatch):
    (trained / "site/extra-1.dist-info").mkdir(parents=True)
    (trained / "site/extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    (trained / "site/extra-1.dist-info/entry_points.txt").write_text("[anystep.plugins]\nextra = extra\n")
    (trained / "site/extra.py").write_text(PLUGIN.partition('OPTIMIZERS["')[0])
    monkeypatch.setenv("PYTHONPATH", str(trained / "site"), prepend=os.pathsep)
    runs.finish(runs.start(["export", "--workdir=run", "--out=export"], cwd=trained))
    stored = json.loads((trained / "export/config.json").read_text())
    assert stored["plugins"] == {"transport.cubic": "extra", "optimizer.sgd": "mine.py"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "There is no plugin"),
        ("\n\n1 / 0", "at line 3 with ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("from tim.transports import TRANSPORTS\nTRANSPORTS['edm'] = abs", "edm is built in"),
    ],
)
def test_a_broken_plugin_is_named(text, words, anystep, tmp_path, capsys):
    if text:
        (tmp_path / "broken.py").write_text(text)
    assert anystep("compare", "--workdirs=a", "--out=b", f"--plugins={tmp_path}/broken.py") == 2
    assert words in capsys.readouterr().err
