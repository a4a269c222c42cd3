import csv
import json
from unittest import mock

import pytest

from common.data import DataSpec
from common.errors import UserError
from common.reporting import compare as module
from common.reporting.compare import compare, summarise_seeds
from common.storage.workdir import Run
from configs import base


def evaluation(steps, frechet, **protocol):
    defaults = {"features": "pixels", "count": 1000, "checkpoint_step": 30, "split": "held-out", "seed": 0}
    return {"steps": steps, "frechet": frechet, "kid": 0.5, "count": 1000, "protocol": defaults | protocol}


@pytest.fixture
def run(tmp_path):
    def write(name, evaluations=(), seed=0, rate=0.1, **fields):
        path = tmp_path / "runs" / name
        path.mkdir(parents=True)
        config = base.tim(seed=seed, steps=30, data={"held_out_share": rate}, **fields)
        (path / "config.json").write_text(json.dumps(Run(config, DataSpec(8, 8, 1)).to_json()))
        log = [{"step": 10 * i, "loss": 1 / i, "images_per_second": speed} for i, speed in ((1, 5), (2, 90), (3, 80))]
        lines = map(json.dumps, [*log, {"step": 30, "frechet": 1.0}])
        (path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 40, "lo']))
        if evaluations:
            (path / "evaluations.jsonl").write_text("\n".join(map(json.dumps, evaluations)))
        return str(path)

    return write


@pytest.fixture
def plotted():
    with mock.patch.object(module, "line_plot") as plot:
        plot.side_effect = lambda path, *args, **kwargs: path.write_bytes(b"")
        yield lambda: plot.call_args.args[1]


def test_differing_fields_become_columns(run, tmp_path):
    workdirs = [run("a", [evaluation(4, 2.0), evaluation(1, 8.0)]), run("b", [evaluation(1, 9.0)], rate=0.2), run("c")]
    rows = compare(workdirs, tmp_path / "out")
    training = {"trained_steps": 30, "loss": 1 / 3, "images_per_second": 80}
    assert rows == [
        {"run": "a", "config.data.held_out_share": 0.1, "steps": 1, "frechet": 8.0, "kid": 0.5, **training},
        {"run": "a", "config.data.held_out_share": 0.1, "steps": 4, "frechet": 2.0, "kid": 0.5, **training},
        {"run": "b", "config.data.held_out_share": 0.2, "steps": 1, "frechet": 9.0, "kid": 0.5, **training},
        {"run": "c", "config.data.held_out_share": 0.1, **training},
    ]
    with open(tmp_path / "out/comparison.csv") as file:
        assert [row["frechet"] for row in csv.DictReader(file)] == ["8.0", "2.0", "9.0", ""]
    text = (tmp_path / "out/comparison.md").read_text()
    assert "held-out" in text and "different protocols" not in text
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_the_latest_checkpoint_protocol_and_line_win(run, tmp_path, plotted):
    history = [evaluation(8, 1.0, count=50), evaluation(1, 2.0), evaluation(2, 3.0), evaluation(1, 4.0)]
    rows = compare([run("a", [*history, evaluation(1, 5.0, checkpoint_step=20)])], tmp_path / "out")
    assert [(row["steps"], row["frechet"]) for row in rows] == [(1, 4.0), (2, 3.0)]
    assert plotted() == {"a": ([1, 2], [4.0, 3.0])}


def test_seeds_are_pooled_only_under_one_protocol(run, tmp_path, plotted):
    workdirs = [run(f"s{seed}", [evaluation(1, 1.0 + 2 * seed, seed=seed)], seed=seed) for seed in range(3)]
    rows = compare([*workdirs, run("other", [evaluation(1, 50.0, count=10)], seed=3)], tmp_path / "out")
    assert [row["protocol.count"] for row in rows] == [1000, 1000, 1000, 10]
    assert [(line["seeds"], line["frechet"]) for line in summarise_seeds(rows)] == [(3, "3 ± 2")]
    assert plotted() == {"s0, protocol.count=1000 (mean of 3)": ([1], [3.0]), "other, protocol.count=10": ([1], [50.0])}
    text = (tmp_path / "out/comparison.md").read_text()
    assert "different protocols" in text and "3 ± 2" in text


def test_unevaluated_runs_plot_their_loss(run, tmp_path, plotted):
    compare([run("a/run"), run("b/run")], tmp_path / "out")
    assert plotted() == dict.fromkeys(["a/run", "b/run"], ([10, 20, 30], [1, 1 / 2, 1 / 3]))


@pytest.mark.parametrize("name", ["comparison.md", "comparison.csv", "comparison.png"])
def test_only_its_own_output_is_replaced(run, tmp_path, plotted, name):
    workdirs = [run("a")]
    assert compare(workdirs, tmp_path / "out") == compare(workdirs, tmp_path / "out")
    (tmp_path / "out" / name).write_text("edited")
    with pytest.raises(UserError, match="changed since"):
        compare(workdirs, tmp_path / "out")
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="compare did not write"):
        compare(workdirs, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("comparison.*")] == ["mine"]


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    for workdirs in ([], [str(tmp_path)]):
        with pytest.raises(UserError):
            compare(workdirs, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_choice_shows_only_the_arguments_that_set_it_apart(run, tmp_path, plotted):
    workdirs = [run("a", network="dit(width=8, patch=2)"), run("b", network="dit(width=16, patch=2)")]
    rows = module.compare(workdirs, tmp_path / "out")
    assert [row["config.network"] for row in rows] == ["dit(width=8)", "dit(width=16)"]
