"""What a user gets: the built wheel, run outside the checkout on the examples and on the manual's own code."""

import ast
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from anystep import binding, cli
from anystep.runs import read_config
from tests.runs import DIT, ROOT, SMALL, losses

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ["on_arrays.py", "own_loss_term.py", "own_network.py", "own_transport.py", "translate_with_onnx.py"]
SHORT = ["--config.steps=4", "--config.sample_every=0"]
TINY = [*SHORT, "--config.optimizer=adamw", f"--config.network={DIT}"]
each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)


def succeed(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def tokens(page, *kinds):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in succeed("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    succeed(sys.executable, "-m", "pip", "wheel", *offline, "./source", cwd=folder)
    return next(folder.glob("anystep-*.whl"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """A venv with the wheel, which borrows this one's libraries."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    # Python reads no .pth file in a folder that a .pth file names, so an editable install stays out of sight.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    succeed(folder / "bin/python", "-I", "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
    return folder


@pytest.fixture
def shell(environment, tmp_path):
    """Runs a command with that venv active, in a folder that holds only the examples. Returns its standard output."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return lambda program, *rest: succeed(environment / "bin" / program, *rest, cwd=tmp_path, env=variables)


def commands_of(example):
    lines = ast.get_docstring(ast.parse((ROOT / "examples" / example).read_text("utf-8"))).splitlines()
    return [shlex.split(line) for line in lines if line.startswith(("anystep ", "python "))]


def test_the_wheel_is_what_runs_and_installs_only_its_packages(wheel, environment, shell):
    packages = {"anystep", "bridge", "common", "configs", "input_pipeline", "tim"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == packages
    script = "import importlib.util as u, sys; print(*(getattr(u.find_spec(x), 'origin', None) for x in sys.argv[1:]))"
    assert shell("python", "-c", script, "main", "commands").split() == ["None", "None"]
    assert shell("python", "-c", script, *packages).count(str(environment)) == len(packages)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_is_under_50_lines(example):
    assert len((ROOT / "examples" / example).read_text("utf-8").splitlines()) < 50


# Commands share a process, since each would spend longer on imports than on its work.
IN_TURN = """
import shlex, sys
from anystep import cli

for command in sys.argv[1:]:
    sys.argv = shlex.split(command)
    cli.FLAGS.unparse_flags()
    try:
        cli.run()
    except SystemExit as stop:
        assert stop.code == 0, command
"""


@pytest.mark.parametrize(
    ("example", "name", "entry", "flags"),
    [
        ("own_loss_term.py", "features", "loss_terms.features", TINY),
        ("own_network.py", "mlp", "network.mlp", SHORT),  # with Muon, which asks the network for its hidden layers
        ("own_transport.py", "power", "transport.power", TINY),
    ],
)
def test_a_plugin_trains_samples_evaluates_and_exports(example, name, entry, flags, shell, tmp_path):
    train, *later = commands_of(example)
    shell(*train, *flags)
    assert np.isfinite(losses(tmp_path / "runs" / name, name if entry.startswith("loss_terms") else "loss")[-1])

    printed = shell("python", "-c", IN_TURN, *map(shlex.join, later))
    assert np.asarray(Image.open(tmp_path / f"{name}.png")).std() > 0
    scores = [json.loads(line) for line in printed.splitlines()]
    assert [(x["steps"], x["count"], x["frechet"] > 0) for x in scores] == [(1, 1000, True), (4, 1000, True)]
    stored = json.loads((tmp_path / "exports" / name / "config.json").read_text())
    assert (stored["step"], stored["plugins"]) == (4, {entry: f"examples/{example}"})
    assert (tmp_path / "exports" / name / "weights.safetensors").exists()


def test_arrays_train_sample_evaluate_and_export(shell, tmp_path):
    (command,) = commands_of("on_arrays.py")
    assert re.findall(r"(\d) steps: Fréchet distance \d", shell(*command, "4")) == ["1", "4"]
    assert Image.open(tmp_path / "shapes.png").size == (8 * 16, 16)
    assert (tmp_path / "runs/shapes/held_out.npz").exists()
    stored = json.loads((tmp_path / "exports/shapes/config.json").read_text())
    assert (stored["step"], stored["data"]["class_names"]) == (4, ["disc", "square"])


# The runs and files that the manual's code names, and then each page in a namespace of its own.
READER = f"""
import json
import anystep
import numpy as np

for config in "tim_digits", "bridge_digits":
    anystep.train(config, "runs/" + config, **{SMALL | {"network": DIT, "steps": 1, "objective": "diffusion"}!r})
for seed, name in enumerate(["reference", "samples"]):
    np.savez(name, np.random.default_rng(seed).integers(0, 256, (16, 2, 2, 1), np.uint8))

with open("pages.json") as file:
    for page, blocks in json.load(file).items():
        namespace = dict(__name__="__main__")
        for block in blocks:
            exec(compile(block, page, "exec"), namespace)
            print("ran", page)
"""


def test_the_manuals_python_runs(shell, tmp_path):
    def blocks(page):  # each after blank lines, so that a traceback gives the page's own line
        return ["\n" * (x.map[0] + 1) + x.content for x in tokens(page, "fence") if x.info == "python"]

    (tmp_path / "pages.json").write_text(json.dumps({str(page): blocks(page) for page in PAGES}))
    written = sum(page.read_text("utf-8").count("```python") for page in PAGES)
    assert len(re.findall("^ran ", shell("python", "-c", READER), re.M)) == written > 0


@each_page
def test_the_manuals_commands_parse_and_name_real_configs_and_fields(page):
    code = "\n".join(x.content for x in tokens(page, "code_block", "code_inline")).replace("\\\n", " ")
    for quote, line in re.findall(r'(?:^| |("))(?:python main\.py|anystep) (.+)', code, re.M):  # also after srun or ssh
        arguments = ["anystep", *shlex.split(line.removesuffix(quote), comments=True)]
        cli.FLAGS.unparse_flags()
        overrides = cli.parse(arguments)[1]
        read_config(cli.FLAGS.config or "tim_digits", overrides)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_manuals_links_resolve(page):
    for token in tokens(page, "link_open", "image"):
        link = token.attrs.get("href") or token.attrs["src"]
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_manuals_paths_exist():
    for name in {x.content for page in PAGES for x in tokens(page, "code_inline")}:
        if re.fullmatch(r"(anystep|bridge|common|configs|examples|input_pipeline|tests|tim)/[\w./]*", name):
            assert (ROOT / name).exists(), name


def test_the_manual_gives_every_table():
    listed = re.findall(
        r"^\| `([\w.]+)`.*?`([\w.]+)\.([A-Z_]+)`", (ROOT / "docs/extending.md").read_text("utf-8"), re.M
    )
    documented = {(field, id(getattr(sys.modules[module], name))) for field, module, name in listed}
    configs = [read_config(name, {}) for name in ("tim_digits", "bridge_digits", "bridge_fashion")]
    tables = [item for config in configs for item in binding.tables(config).items() if item[0] != "data.layout"]
    assert documented == {(field, id(table)) for field, table in tables}
