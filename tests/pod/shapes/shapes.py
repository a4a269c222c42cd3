"""A data set for `tfds build` that needs no download."""

import numpy as np
import tensorflow_datasets as tfds


class Shapes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(8, 8, 1)),
            "label": tfds.features.ClassLabel(names=["bar", "post"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(range(1100)), "validation": self._generate_examples(range(1100, 1400))}

    def _generate_examples(self, numbers):
        for number in numbers:
            image = np.random.default_rng(number).integers(32, size=(8, 8, 1), dtype=np.uint8)
            image[number // 2 % 8] = 255
            yield number, {"image": image.swapaxes(0, 1) if number % 2 else image, "label": number % 2}
