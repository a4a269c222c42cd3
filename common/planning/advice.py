"""What to set so that a step fits, estimated from the one program that did not."""

import itertools

from common.training.step import Trainer

MARGIN = 0.9  # of the limit, since this is an estimate
WHOLE_BYTES = 8  # for each weight, on every device: a gathered copy, its gradient and their sum over microbatches
REMAT_SHARE = 0.3  # of the activations; deep networks keep less


def flags_to_fit(trainer: Trainer, rows: int, peak: int, limit: int) -> str:
    """The first that is enough of: shards, which cost no arithmetic; microbatches, which cost little; recomputing."""
    config, mesh, state = trainer.config, trainer.layout.mesh, trainer.state_bytes_per_device
    whole = WHOLE_BYTES * sum(x.size for x in trainer.pipeline.blueprint.shapes.values())
    activations = max(peak - state - whole / 2, 0) * config.accumulate
    periods = rows // (mesh.size * trainer.period)

    def divisors(number: int, least: int) -> list[int]:
        return [divisor for divisor in range(least, number + 1) if number % divisor == 0]

    options = dict.fromkeys([config.remat, True]), divisors(periods, config.accumulate)
    for remat, accumulate, fsdp in itertools.product(*options, divisors(mesh.size, mesh.shape["fsdp"])):
        kept = activations / accumulate * (1 if remat == config.remat else REMAT_SHARE)
        if state * mesh.shape["fsdp"] / fsdp + whole + kept <= MARGIN * limit:
            flags = {
                f"--config.parallel='mesh(fsdp={fsdp})'": fsdp != mesh.shape["fsdp"],
                f"--config.accumulate={accumulate}": accumulate != config.accumulate,
                "--config.remat=True": remat != config.remat,
            }
            return f"Set {' '.join(flag for flag, changed in flags.items() if changed)}, and plan again to confirm it."
    if state > whole and whole < MARGIN * limit and state + whole > MARGIN * limit:
        return "Its state is too large for so few. Raise --gpus, and set --config.parallel='mesh(fsdp=N)' to as many."
    return "No setting is enough. Choose a smaller --config.network or --config.data.image_size."
