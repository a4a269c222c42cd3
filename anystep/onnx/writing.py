"""Writes an ONNX model, once ONNX Runtime has read it from the disk and given what JAX gives."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from etils import epath

from anystep.onnx.models import Case, public
from anystep.onnx.sampler import unwritable
from common.errors import require
from common.storage import ownership
from common.storage.files import PARTIAL, is_remote
from common.storage.ownership import Output

TOLERANCE = 1e-3
LARGEST_FILE = 2**31 - 2**27  # of weights in one protobuf, which leaves room for the graph


def weights_beside(output: Output) -> Output:
    return output._replace(path=output.path.parent / f"{output.path.name}.data")


def write(output: Output, model: ir.Model, case: Case) -> tuple[float, list[str]]:
    """Returns the largest difference from JAX, and the files."""
    outputs, remote = (weights_beside(output), output), is_remote(output.path)
    weights = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    apart = sum(x.nbytes for x in weights if x is not None) > LARGEST_FILE
    output.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", None if remote else output.path.parent) as folder:
        data, file = staged = [Path(folder) / x.path.name for x in outputs]
        model.metadata_props["written_by"] = ownership.UNSIGNED  # the keys are sorted, so this ends the file
        ir.save(model, file, "protobuf", external_data=data.name if apart else None)
        for path in filter(Path.exists, staged):
            ownership.sign_at_end(path)
        difference = _difference(file, case)
        message = f"The ONNX model differs from JAX by {difference:.2g}, past {TOLERANCE:g}, so nothing was written."
        require(difference <= TOLERANCE, f"{message} Try fewer --steps, less --guidance or another --sampler.")
        for target in outputs:
            target.require_replaceable_file()
        for path, target in zip(staged, outputs, strict=True):
            if not path.exists():
                target.path.unlink(missing_ok=True)
            elif remote:
                epath.Path(path).copy(target.path, overwrite=True)
            else:
                path.replace(os.fspath(target.path))
    return difference, [str(x.path) for x in outputs[::-1][: 1 + apart]]


def _difference(file: Path, case: Case) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        (images,) = session.run(None, {public(name): x for name, x in case.inputs.items()})
    except Exception as error:  # its errors have no class in common
        raise unwritable(error) from None
    return float(np.abs(images - case.images).max()) if images.shape == case.images.shape else np.inf
