"""Translates a picture with an exported bridge. It needs onnxruntime, NumPy and Pillow, and neither anystep nor JAX.

anystep export --workdir=runs/x4 --out=x4.onnx --steps=1
python examples/translate_with_onnx.py x4.onnx small.png large.png
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

if len(sys.argv) != 4:
    sys.exit(f"Usage: python {sys.argv[0]} MODEL.onnx SOURCE RESULT")
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
shapes = {given.name: given.shape for given in session.get_inputs()}  # a free size is a name, and not a number
metadata = session.get_modelmeta().custom_metadata_map
if "source" not in shapes or {json.loads(metadata[key]) for key in ("dtype", "source_dtype")} != {"uint8"}:
    sys.exit(f"{sys.argv[1]} is not a bridge between 8-bit pictures.")

_, height, width, channels = shapes["source"]
picture = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert({1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[channels])
if isinstance(height, int):  # a whole-image model takes one size
    picture = picture.resize((width, height), Image.Resampling.BICUBIC)
inputs = {"source": np.atleast_3d(np.asarray(picture, np.float32))[None] / 127.5 - 1}

size = [round(side * json.loads(metadata["scale"])) for side in (picture.height, picture.width)]
random = np.random.default_rng(0)
for name in sorted(shapes.keys() & {"noise", "step_noise"}):  # at the result's size; step_noise has its steps first
    inputs[name] = random.standard_normal((*shapes[name][:-4], 1, *size, shapes[name][-1]), np.float32)

(images,) = session.run(["images"], inputs)
pixels = (127.5 * (images[0] + 1)).round().astype(np.uint8)
Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(sys.argv[3])
