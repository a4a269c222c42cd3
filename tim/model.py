"""A trained Transition Model, for use from Python."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from common import runtime
from common.arrays import Images
from common.data import Batch
from common.errors import at_most, require
from common.networks.protocol import Condition
from common.sampling import model
from configs import limits
from tim.pipeline import TimPipeline


class Model(model.Model[TimPipeline]):
    pipeline_class = TimPipeline

    def sample(
        self,
        labels: Sequence[int | str] | None = None,
        *,
        prompts: Sequence[str] | None = None,
        count: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        size: tuple[int, int] | None = None,
        guidance: float | None = None,
        sampler: str | None = None,
        noise: ArrayLike | None = None,
        own_units: bool = False,
    ) -> np.ndarray:
        """Images [N, H, W, C] in [−1, 1]: one for each label or prompt, or `count` of them with those in a cycle.

        `steps` is 4, or 20 for a diffusion model's `multistep` and `ddim`. With `own_units` the images have the
        data's type and units instead.

        `noise` is the standard normal start, [N, H, W, C] or of the latents' shape; it also gives N and the size. A
        sampler that draws more noise on the way still takes that from `seed`.

            images = model.sample(labels=[1, 7], steps=1, seed=0)
        """
        if noise is not None:
            require(np.ndim(noise) == 4, f"noise must be [count, height, width, channels], not {np.shape(noise)}.")
            rows, height, width, _ = np.shape(noise)
            count = count or (None if np.size(np.array(prompts if labels is None else labels)) > 1 else rows)
            size = size or (height * self.pipeline.downscale, width * self.pipeline.downscale)
        requests = self._with_noise(self.requests(labels, prompts, count), noise, size)
        steps = self.pipeline.chosen_sampling(sampler).default_steps if steps is None else steps
        images = np.stack(self.images(requests, steps=steps, seed=seed, size=size, guidance=guidance, sampler=sampler))
        return self.run.data.values.restore(images) if own_units else images

    def predict(
        self, x: ArrayLike, t: ArrayLike, r: ArrayLike, condition: ArrayLike | Condition | None = None
    ) -> Images:
        """f(x, t, r), with which x_r = A x + B f. x is [B, H, W, C], and t and r are numbers or [B].

        `condition` is labels [B], text features [B, L, D] or a `Condition`; None is no label.

            images = noise - model.predict(noise, 1.0, 0.0, [1, 7])  # one jump, for ot_fm
        """
        x, pipeline = jnp.asarray(x, jnp.float32), self.pipeline
        if isinstance(condition, Condition):
            pass
        elif pipeline.text_encoder:
            require(condition is not None, "This model needs text features as its condition.")
            condition = Condition(text=jnp.asarray(condition, jnp.float32))
        else:
            labels = np.broadcast_to(
                pipeline.classes if condition is None or not pipeline.classes else condition, len(x)
            )
            valid = ((0 <= labels) & (labels <= pipeline.classes)).all()
            require(valid, f"Labels run from 0 to {pipeline.classes - 1}, and {pipeline.classes} means no label.")
            condition = Condition(jnp.asarray(labels) if pipeline.classes else None)
        t, r = (jnp.broadcast_to(jnp.asarray(time, jnp.float32), len(x)) for time in (t, r))
        with runtime.cached_compilation():
            return self._predict(self.params, x, t, r, condition)

    def requests(
        self, labels: Sequence[int | str] | None, prompts: Sequence[str] | None, count: int | None
    ) -> Iterator[Batch]:
        pipeline = self.pipeline
        require(labels is None or pipeline.classes, "This model has no classes. Leave out the labels.")
        require(
            prompts is None or pipeline.text_encoder, "This model was not trained on captions. Leave out the prompts."
        )
        rows: list[Batch] = [{}]
        if pipeline.text_encoder:
            require(prompts is not None, "This model needs prompts: --prompts=FILE, with one on each line.")
            rows = [{"caption": prompt} for prompt in ([prompts] if isinstance(prompts, str) else prompts or ())]
        elif pipeline.classes:
            given = range(pipeline.classes) if labels is None else [labels] if isinstance(labels, str | int) else labels
            rows = [{"label": np.int32(self._label(label))} for label in given]
        require(rows and (count is None or count > 0), "Ask for at least one image.")
        at_most(limits.IMAGES, "count", count or 0)
        return itertools.islice(itertools.cycle(rows), count or len(rows))

    def _label(self, label: int | str) -> int:
        """A class's number, or its name. A number that is also another class's name is ambiguous."""
        names = self.run.data.class_names
        if isinstance(label, str) and label in names:
            clash = label.isdecimal() and int(label) < len(names) and names[int(label)] != label
            require(
                not clash, f"Label {label} is one class's name and another's number. Write name:{label} or #{label}."
            )
            return names.index(label)
        if isinstance(label, str) and label.removeprefix("name:") in names:
            return names.index(label.removeprefix("name:"))
        number = str(np.asarray(label)).removeprefix("#")
        require(
            number.isdecimal() and int(number) < len(names),
            f"Label {label} is out of range. Use 0 to {len(names) - 1}, or a class's name, such as {names[0]!r}.",
        )
        return int(number)

    @functools.cached_property
    def _predict(self) -> Callable[..., Images]:
        return jax.jit(lambda params, *inputs: self.pipeline.transition(params)(*inputs))
