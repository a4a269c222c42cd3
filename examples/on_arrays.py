"""Training on arrays, and every later step, from Python: discs and squares in random colours.

python examples/on_arrays.py
"""

import sys

import numpy as np
from PIL import Image

import anystep

random = np.random.default_rng(0)
labels = random.integers(2, size=4000)
offsets = abs(np.moveaxis(np.mgrid[:16, :16], 0, -1) - random.uniform(6, 9, (4000, 1, 1, 2)))
distances = np.where(labels[:, None, None], offsets.max(-1), np.linalg.norm(offsets, axis=-1))
coverage = (5 - distances).clip(0, 1)[..., None]
images = 2 * coverage * random.uniform(0.3, 1, (4000, 1, 1, 3)) - 1  # NHWC, in [−1, 1]

model = anystep.train(
    "tim_digits",  # a small network; tim_folder is sized for a GPU
    "runs/shapes",
    data={"image": images, "label": labels},
    class_names=["disc", "square"],
    steps=int(sys.argv[1]) if sys.argv[1:] else 1000,
)

samples = model.sample(labels=["disc", "square"], count=8, steps=1)
Image.fromarray((127.5 * (np.hstack(samples) + 1)).round().astype(np.uint8)).save("shapes.png")

for scores in anystep.evaluate("runs/shapes", steps=[1, 4], count=1000):
    print(f"{scores['steps']} steps: Fréchet distance {scores['frechet']:.2f}")

anystep.export("runs/shapes", "exports/shapes")
