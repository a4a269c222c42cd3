"""A trained Transition Model, for use from Python."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from common.data import Batch
from common.errors import at_most, require
from common.networks.dit import Text
from common.sampling import model
from configs import limits
from tim.parts import Parts


class Model(model.Model):
    def sample(
        self,
        labels: Sequence[int | str] | None = None,
        *,
        prompts: Sequence[str] | None = None,
        count: int | None = None,
        steps: int = 4,
        seed: int = 0,
        size: tuple[int, int] | None = None,
        guidance: float | None = None,
        sampler: str | None = None,
    ) -> np.ndarray:
        """Images [N, H, W, C] in [−1, 1]: one for each label or prompt, or `count` of them with those in a cycle."""
        rows = self.requests(labels, prompts, count)
        return np.stack(self.images(rows, steps=steps, seed=seed, size=size, guidance=guidance, sampler=sampler))

    def predict(self, x: ArrayLike, t: ArrayLike, r: ArrayLike, condition: Any = None) -> jax.Array:
        """The network f(x, t, r). `condition` is labels [B], text features [B, L, D] or a `Text`; None is no label."""
        x, parts = jnp.asarray(x, jnp.float32), self._parts
        if parts.text_encoder:
            require(condition is not None, "This model needs text features as its condition.")
            condition = condition if isinstance(condition, Text) else Text(jnp.asarray(condition, jnp.float32))
        elif parts.classes:
            condition = np.broadcast_to(parts.classes if condition is None else condition, len(x))
            valid = ((0 <= condition) & (condition <= parts.classes)).all()
            require(valid, f"Labels run from 0 to {parts.classes - 1}, and {parts.classes} means no label.")
        t, r = (jnp.broadcast_to(jnp.asarray(time, jnp.float32), len(x)) for time in (t, r))
        return self._predict(self.params, x, t, r, condition)

    def requests(
        self, labels: Sequence[int | str] | None, prompts: Sequence[str] | None, count: int | None
    ) -> Iterator[Batch]:
        parts = self._parts
        require(labels is None or parts.classes, "This model has no classes. Leave out the labels.")
        require(prompts is None or parts.text_encoder, "This model was not trained on captions. Leave out the prompts.")
        rows: list[Batch] = [{}]
        if parts.text_encoder:
            require(prompts is not None, "This model needs prompts: --prompts=FILE, with one on each line.")
            rows = [{"caption": prompt} for prompt in ([prompts] if isinstance(prompts, str) else prompts or ())]
        elif parts.classes:
            given = range(parts.classes) if labels is None else [labels] if isinstance(labels, str | int) else labels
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
    def _parts(self) -> Parts:
        return Parts(self.run)

    @functools.cached_property
    def _predict(self) -> Any:
        return jax.jit(lambda params, *inputs: self._parts.network(params)(*inputs))
