"""anystep: image generators that work in one network call and get better with more.

  train        --config=FILE --workdir=DIR       the default command; run it again to resume
  train        --workdir=DIR                     resumes a run from its stored config
  sample       --workdir=DIR --out=PATH [--steps=4] [--count=64] [--seed=0] [--size=HxW] [--guidance=W]
               [--labels=1,7 | --prompts=FILE | --sources=PATH] [--sampler=CHOICE] [--trace]
               [--mean] [--spread=N] [--tile=PIXELS] [--before]   for a bridge
  evaluate     --workdir=DIR [--steps=1,2,4,8] [--count=N] [--features=CHOICE] [--reference=PATH]
  evaluate     --workdir=DIR --sources=PATH --reference=PATH [--mean]      translations against targets, at full size
  evaluate     --samples=PATH --reference=PATH [--features=CHOICE] [--sources=PATH]
  inspect      --config=FILE [--out=x.png]       what the data was read as
  prepare      --config=FILE --out=DIR           images → shards of pixels or latents
  import       --weights=NAME_OR_PATH --workdir=DIR [--config=FILE]   a diffusers model, or official PyTorch weights
  export       --workdir=DIR --out=DIR           averaged weights as safetensors, with their config
  export       --workdir=DIR --out=x.onnx [--steps=1] [--sampler=CHOICE] [--guidance=W] [--size=HxW] [--mean]
  benchmark    --config=FILE [--steps=1] [--count=N]           speed and memory of training and sampling
  plan         --config=FILE [--gpus=1] [--count=N] [--out=DIR]   what it needs on H100s, with none at hand
  compare      --workdirs=A,B,C --out=DIR        one table and one plot over runs
  sweep        --config=FILE --sweep=NAME --workdir=DIR [--seeds=0,1]      one of the papers' ablations
  derivatives  --workdir=DIR --out=DIR           the DDE's error and cost against the JVP

Set any config field with --config.a.b=value; configs/base.py lists them. Every command takes --plugins=FILE.
"""

import errno
import importlib
import os
import sys

from absl import flags

from common.errors import UserError, require, unknown
from configs import limits

FLAGS = flags.FLAGS
flags.DEFINE_string("config", None, "A config file, or the name of a shipped one.")
flags.DEFINE_string("workdir", None, "A run's folder. To read from, also an export or hf://owner/name.")
flags.DEFINE_list("workdirs", None, "The runs to compare.")
flags.DEFINE_string("out", None, "Where to write. For samples, an .npz, one .png or a folder.")
flags.DEFINE_list("steps", None, "Network calls for each image.")
flags.DEFINE_integer("count", None, "Images in all; for a bridge's `sample`, for each source.", 1, limits.IMAGES)
flags.DEFINE_integer("gpus", 1, "The H100s to plan for.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Of the sampling noise.")
flags.DEFINE_list("labels", None, "Classes, by number or name.")
flags.DEFINE_string("prompts", None, "A text file with one prompt on each line.")
flags.DEFINE_string("sources", None, "Images to translate: a file, a folder or a pattern.")
flags.DEFINE_string("size", None, "HEIGHTxWIDTH, if not the training size.")
flags.DEFINE_float("guidance", None, "The scale of classifier-free guidance; 1 is none.")
flags.DEFINE_string("sampler", None, "Such as 'stochastic(rho=0.2)' or 'dbim(order=2)'.")
flags.DEFINE_bool("trace", False, "Write one .png of the states on the way to each image.")
flags.DEFINE_bool("mean", False, "For a bridge, the expected image in place of a draw, in one call.")
flags.DEFINE_bool("before", False, "For a bridge, draw each source left of its result, in one .png.")
flags.DEFINE_integer("spread", None, "For a bridge, also write the standard deviation of so many draws.", 2)
flags.DEFINE_integer("tile", None, "For a patch model, the side of a tile in the result's pixels.", 1)
flags.DEFINE_string("features", None, "pixels, inception or dinov2.")
flags.DEFINE_string("samples", None, "A folder or an .npz to score.")
flags.DEFINE_string("reference", None, "A folder or an .npz to score against, if not the run's data.")
flags.DEFINE_string("weights", None, "A diffusers model's Hub name or folder, or a .safetensors, .pt or .bin file.")
flags.DEFINE_string("sweep", None, "A sweep file, or the name of one in configs/sweeps.")
flags.DEFINE_list("seeds", None, "Repeat the sweep with each of these.")
flags.DEFINE_bool("accept_changed_data", False, "Go on although the run's data is not what it was.")
flags.DEFINE_multi_string("plugins", [], "Python files that add choices, such as your own network.")
flags.DEFINE_string("coordinator", None, "For many hosts: auto, none, or the first host's ADDRESS:PORT.")
flags.DEFINE_integer("process_count", None, "With a coordinator's address, how many processes there are.")
flags.DEFINE_integer("process_index", None, "With a coordinator's address, which this one is.")

# A command's module in commands/, the flags that it needs, and those that it may have.
COMMANDS = {
    "train": ("train", "workdir", "config accept_changed_data"),
    "sample": (
        "sample",
        "workdir out",
        "steps count seed labels prompts sources size guidance sampler trace mean spread tile before "
        "accept_changed_data",
    ),
    "evaluate": (
        "evaluate",
        "",
        "workdir steps count seed guidance sampler features samples sources reference mean accept_changed_data",
    ),
    "inspect": ("inspect", "config", "out"),
    "prepare": ("prepare", "config out", ""),
    "import": ("import_weights", "weights workdir", "config"),
    "export": ("export", "workdir out", "steps sampler guidance size mean"),
    "benchmark": ("benchmark", "config", "steps count"),
    "plan": ("plan", "config", "gpus count out"),
    "compare": ("compare", "workdirs out", ""),
    "sweep": ("sweep", "config sweep workdir", "seeds accept_changed_data"),
    "derivatives": ("derivatives", "workdir out", "count"),
}
QUOTED = 1000  # characters from each end of a message
SHARED_FLAGS = ("plugins", "coordinator", "process_count", "process_index")
OWN_FLAGS = [flag.name for flag in FLAGS.get_flags_for_module(sys.modules[__name__])]


def parse(argv: list[str]) -> tuple[str, dict[str, str]]:
    """Sets the flags. Returns the command, and the config fields to override."""
    overrides, rest, arguments = {}, [], iter(argv)
    for argument in arguments:
        if argument.startswith("--config."):
            field, equals, value = argument.removeprefix("--config.").partition("=")
            overrides[field] = value if equals else next(arguments, "")
        else:
            rest.append(argument)
    try:
        command, *extra = FLAGS(rest)[1:] or ["train"]
    except flags.UnrecognizedFlagError as error:
        raise unknown("flag", error.flagname, OWN_FLAGS) from None
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    require(not extra, f"Unexpected argument {' '.join(extra)!r}. Flags are written --name=value.")
    needed, optional = (names.split() for names in COMMANDS[command][1:])
    for name in OWN_FLAGS:
        require(FLAGS[name].value or name not in needed, f"{command} needs --{name}. See --help.")
        hint = f" Did you mean --config.{name}?" if "config" in needed + optional and name in ("steps", "seed") else ""
        allowed = name in (*needed, *optional, *SHARED_FLAGS)
        require(allowed or not FLAGS[name].present, f"{command} does not take --{name}.{hint} See --help.")
    require(FLAGS.coordinator or FLAGS.process_count is FLAGS.process_index is None, "Many hosts need --coordinator.")
    return command, overrides


def main(argv: list[str]) -> int:
    command, overrides = parse(argv)
    module, *names = COMMANDS[command]
    options: dict = {name: FLAGS[name].value for name in " ".join(names).split()}
    # The rest is imported late, so that --help and usage errors answer at once.
    from common import plugins, runtime
    from common.devices import hosts

    runtime.configure_process(cpu_only=command == "plan")
    if FLAGS.coordinator or command not in ("plan", "compare"):
        hosts.join(FLAGS.coordinator, FLAGS.process_count, FLAGS.process_index)
    runtime.own_the_log()
    plugins.load(file for given in FLAGS.plugins for file in ([given] if os.path.exists(given) else given.split(",")))
    if options.get("config"):
        from anystep.runs import read_config
        from common.training.continuing import inheriting

        config = read_config(options["config"], overrides)
        as_trained = command in ("prepare", "inspect", "benchmark", "plan")
        options["config"] = inheriting(config, overrides) if as_trained else config
    if "config" not in options or command in ("train", "sweep", "import"):
        options["overrides"] = overrides
    return importlib.import_module(f"anystep.commands.{module}").run(**options) or 0


def run() -> None:
    if len(sys.argv) == 1 or {"-h", "--help"} & set(sys.argv):
        print(__doc__, FLAGS.module_help(sys.modules[__name__]).partition(":")[2], sep="")
        return
    try:
        status = main(sys.argv)
    except UserError as error:
        status = _fail(str(error))
    except KeyboardInterrupt:
        status = 130
    except OSError as error:
        if error.errno not in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EACCES,
            errno.EROFS,
            errno.ENOTDIR,
            errno.EFBIG,
            errno.ELOOP,
            errno.ENAMETOOLONG,
        ):
            raise
        status = _fail(f"{error}. Check the path, its permissions and the free space, and run again.")
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        from common.devices.parallel import memory_advice

        status = _fail(f"The device is out of memory. {memory_advice()}")
    sys.exit(status)


def _fail(message: str) -> int:
    line = " ".join(message.splitlines())  # which may quote any amount of a user's file
    print(line if len(line) < 2 * QUOTED else f"{line[:QUOTED]} … {line[-QUOTED:]}", file=sys.stderr)
    return 2
