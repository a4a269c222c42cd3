"""CLU's writers and periodic actions without TensorFlow, which they import through one module that we do not use."""

import sys
import types

_stand_in = types.ModuleType("clu.metric_writers.summary_writer")
_stand_in.SummaryWriter = None  # type: ignore[attr-defined]
_before = set(sys.modules)
sys.modules.setdefault(_stand_in.__name__, _stand_in)

from clu import metric_writers, periodic_actions  # noqa: E402

for _name in sys.modules.keys() - _before:  # so that a caller who imports CLU gets the whole of it
    if _name.partition(".")[0] == "clu":
        del sys.modules[_name]

__all__ = ["metric_writers", "periodic_actions"]
