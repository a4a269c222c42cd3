"""A conversion without data: its run is described by the model that it starts from, which is also its teacher."""

import functools
from collections.abc import Collection

from etils import epath
from ml_collections import ConfigDict

from anystep import path_batches, requests
from common.choices import choose, parse
from common.config import sides
from common.errors import require
from common.log import log
from common.storage.weights import read_tensors, write_tensors
from common.storage.workdir import TEACHER, Run, has_checkpoint
from common.training import loop
from common.training.step import Trainer
from tim import conversion
from tim.own_paths import PATHS
from tim.pipeline import TimPipeline

FROM_PARENT = ("guidance_interval", "time_shift_base")  # they shape its paths


def is_asked(config: ConfigDict) -> bool:
    return not config.data.source and config.get("paths", "none") != "none"


def described(config: ConfigDict, given: Collection[str], earlier: Run | None, resumed: bool) -> Run:
    """`earlier` is the run that is resumed, or else the model to convert."""
    require(earlier, "Name the model to convert: --config.init_from=DIR, a workdir, an export or an import.")
    assert earlier
    or_data = "or train on images with --config.data.source=PATH."
    require(not earlier.data.captioned, "A text model's paths need captions. Give images with them as data.source.")
    require(conversion.trains_jumps(config), f"The objective {config.objective} has no jumps. Leave it out, {or_data}")
    bent = earlier.config.top_noise or is_asked(earlier.config)
    message = (
        f"{config.init_from} has left its ODE for jumps. Raise its --config.steps, convert the original, {or_data}"
    )
    require(resumed or not bent, message)
    for field in "repa", "model_guidance":
        require(config[field] == "none", f"{field} needs data. Leave it out, {or_data}")
    require(not config.evaluate_every, f"There are no images to score against. Leave out evaluate_every, {or_data}")
    size = earlier.data.height, earlier.data.width
    message = f"The model's paths are of its own size, {size[0]}x{size[1]}. Leave out data.image_size, {or_data}"
    require(not config.data.image_size or sides(config.data.image_size) == size, message)
    if (unused := sorted(x for x in given if x.startswith("data.") and x != "data.image_size")) and not resumed:
        require(unused == ["data.source"], f"Without data, nothing reads {unused[0]}. Leave it out, {or_data}")

    fields = {name: earlier.config[name] for name in FROM_PARENT if name not in given}
    if not earlier.guidable:
        fields["condition_dropout"] = 0.0
    paths, choice = choose(PATHS, config.paths, "paths"), parse(config.paths, "paths")
    assert paths
    possible = resumed or paths.guidance in (0, 1) or earlier.guidable
    require(possible, "This model cannot be guided. Leave out the paths' guidance.")
    if not paths.guidance:
        stored = choose(PATHS, earlier.config.paths, "paths") if resumed else None
        guidance = float(stored.guidance if stored else earlier.guidance)
        fields["paths"] = str(choice._replace(kwargs=choice.kwargs | {"guidance": guidance}))
    return conversion.fitted(Run(config, earlier.data).with_fields(**fields), earlier)


def job(trainer: Trainer, folder: epath.Path, inherited: loop.Inherited) -> loop.Job:
    """The workdir keeps the teacher, so that the run resumes the same when its parent has changed or is gone."""
    pipeline, resumed = trainer.pipeline, has_checkpoint(folder)
    assert isinstance(pipeline, TimPipeline) and pipeline.paths
    config, paths = pipeline.run.config, pipeline.paths
    pipeline.chosen_sampling()
    message = f"{folder} has lost its {TEACHER}. Restore it, or use a new workdir."
    require(not resumed or (folder / TEACHER).exists(), message)
    teacher: dict = (read_tensors(folder / TEACHER) if resumed else inherited()) or {}

    def keep_teacher() -> None:
        if not resumed:
            write_tensors(folder / TEACHER, teacher)

    def announce() -> None:
        count = config.steps * config.batch_size // (paths.jumps * paths.passes)
        log.info("Learning from about %s of the model's own paths, of %d calls each.", f"{count:,}", paths.calls)

    batches = functools.partial(path_batches.batches, pipeline, teacher, trainer.layout.mesh)
    preview = requests.previewed(pipeline.run, None)
    slow = path_batches.pool_size(pipeline)
    return loop.Job(trainer, folder, batches, preview, lambda model: {}, lambda: teacher, keep_teacher, announce, slow)
