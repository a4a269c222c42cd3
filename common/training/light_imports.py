"""CLU without TensorFlow, and tensorboardX without PyTorch. Each imports its giant for a part that we do not use."""

import sys
import types

_stand_in = types.ModuleType("clu.metric_writers.summary_writer")
_stand_in.SummaryWriter = None  # type: ignore[attr-defined]
_before = set(sys.modules)
sys.modules.setdefault(_stand_in.__name__, _stand_in)
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    import tensorboardX
    from clu import metric_writers, periodic_actions
finally:
    for _name in sys.modules.keys() - _before:  # so that a caller who imports either gets the whole of it
        if _name.partition(".")[0] in ("clu", "torch"):
            del sys.modules[_name]

__all__ = ["metric_writers", "periodic_actions", "tensorboardX"]
