"""Every shipped config and sweep builds, and the papers' lower for TPUs at full size."""

import json
import subprocess
import sys

import pytest

from anystep import synthetic
from anystep.runs import SHIPPED_CONFIGS, build, read_config
from common.config import override, run_file
from common.training.step import Trainer
from tests import runs

NAMES = sorted(path.stem for path in SHIPPED_CONFIGS.glob("*_*.py") if path.stem != "__init__")
SWEEPS = {"tim_digits": "derivative transport weighting", "bridge_digits": "gamma_max k eta base_noise prediction"}


@pytest.mark.parametrize("name", NAMES)
def test_a_config_builds(name):
    size = {"data.image_size": 28, "data.channels": 1} if "fashion" in name else {}  # so that its files are not needed
    if name in ("tim_convert", "dit_released", "sit_released", "repa_released"):  # whose weights give the size
        size = {"data.image_size": 256}
    run = synthetic.assumed_run(read_config(name, size))
    pipeline = Trainer(build(run)).pipeline
    assert pipeline.chosen_sampling().calls(5) == 5
    assert all(side % pipeline.stride == 0 for shape in run.config.data.buckets for side in shape)


@pytest.mark.parametrize(("name", "sweep"), [(name, sweep) for name in SWEEPS for sweep in SWEEPS[name].split()])
def test_a_sweeps_runs_differ(name, sweep):
    config, variants = read_config(name, {}), run_file(sweep, SHIPPED_CONFIGS / "sweeps", "get_sweep")()
    assert len({override(config, changes).to_json() for changes in variants.values()}) == len(variants) > 1


@pytest.mark.parametrize("name", ["bridge_diode", "bridge_edges2handbags"])
def test_the_bridge_data_sets_are_read_as_distributed(name, tmp_path):
    from PIL import Image

    from input_pipeline import loader, opening

    for split in "train", "val":
        (tmp_path / split).mkdir()
        if name == "bridge_diode":
            for suffix, colour in ("", "black"), ("_normal", "white"), ("_depth", "red"):
                Image.new("RGB", (len(split),) * 2, colour).save(tmp_path / split / f"x{suffix}.png")
        else:
            image = Image.new("RGB", (16, len(split)), "black")
            image.paste("white", (0, 0, 8, 8))
            image.save(tmp_path / split / "1_AB.png")
    data = read_config(name, {"data.source": str(tmp_path)}).data
    for split in "train", "held_out":
        (batch,) = loader.ordered_batches(opening.open_dataset(data, split), 8)
        assert (len(batch["name"]), batch["source"].min(), batch["image"].max()) == (1, 255, 0)


LOWER = """
import json, os, sys, jax
jax.config.update("jax_num_cpu_devices", 8)
os.environ["ANYSTEP_BACKEND"] = "tpu"
from anystep.runs import SHIPPED_CONFIGS, build, read_config
from anystep import synthetic
from common.training.step import Trainer

run = synthetic.assumed_run(read_config(sys.argv[1], {"parallel": "mesh(fsdp=8)"}))
trainer = Trainer(build(run))
batch = synthetic.batch_shapes(run.data, trainer.pipeline, run.config.batch_size)
batch = jax.tree.map(lambda x: x.update(sharding=trainer.layout.by_row), batch)
frozen = synthetic.frozen_shapes(trainer.pipeline.frozen_for_training(batch))
frozen = jax.tree.map(lambda x: x.update(sharding=trainer.layout.replicated), frozen)
exported = jax.export.export(trainer.jitted(run.config.steps), platforms=["tpu"])(trainer.abstract_state, frozen, batch)
print(json.dumps([exported.nr_devices, trainer.state_bytes_per_device]))
"""


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("tim_b4", 0.25),
        ("bridge_edges2handbags", 0.55),
        pytest.param("tim_xl2_256", 1.25, marks=pytest.mark.slow),
        pytest.param("tim_xl1_512", 1.25, marks=pytest.mark.slow),
        pytest.param("tim_t2i", 1.63, marks=pytest.mark.slow),
        pytest.param("bridge_diode", 1.03, marks=pytest.mark.slow),
    ],
)
def test_a_paper_config_lowers_for_eight_tpus(name, gib):
    devices, size = json.loads(subprocess.check_output([sys.executable, "-c", LOWER, name], cwd=runs.ROOT))
    assert devices == 8
    assert size / 2**30 == pytest.approx(gib, abs=0.01)
