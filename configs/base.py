"""Every field, with its default and its rules. The other configs are short overrides of these."""

from functools import partial

from ml_collections import ConfigDict

from configs import fields as kinds
from configs import limits
from configs.fields import COUNT, FLAG, NUMBER, POSITIVE_COUNT, SHARE, TEXT, Field, one_of

type Config = ConfigDict
type Sweep = dict[str, dict[str, object]]  # a name for each run → the fields that it changes

Resumable, Inherited = partial(Field, resumable=True), partial(Field, inherited=True)
PRECISIONS = ("float32", "bfloat16")
PIXELS = one_of("auto", "continuous", "ids", "eight_bit")

_SHARED = {
    "seed": Field(0, COUNT, 2**32 - 1),
    "steps": Resumable(100_000, POSITIVE_COUNT, limits.TRAINING_STEPS),
    "batch_size": Field(64, POSITIVE_COUNT, limits.BATCH),  # over all devices
    "init_from": Field("", kinds.OPTIONAL_TEXT),  # a workdir or an export whose weights to start from
    # The data
    "data.source": Field("", TEXT),  # a path, or a choice such as digits, tfds('imagenet2012') or pairs(FROM, TO)
    "data.layout": Field("", kinds.OPTIONAL_TEXT),  # how to read a path given as the source: side_by_side('PATH')
    "data.degrade": Field("none", TEXT),  # makes a bridge's sources: outlines, or downsample(2) + noise(10)
    "data.image_size": Field(0, kinds.SIZE, limits.SIDE),  # 0 is a built-in source's own
    "data.channels": Field(0, COUNT, limits.CHANNELS),  # 0 asks the data; 4 keeps a picture's alpha
    "data.pixels": Field("auto", PIXELS),  # ids are never blended; eight_bit cuts deeper pictures to 8 bits
    "data.source_pixels": Field("auto", PIXELS),
    "data.value_range": Field((), kinds.RANGES),  # in the files' units; () asks the training data
    "data.source_value_range": Field((), kinds.RANGES),
    "data.fit": Field("crop", TEXT),  # crop, random_crop, pad, stretch, adm; patches crops without resizing
    "data.flip": Field(False, FLAG),
    "data.turn": Field(False, FLAG),  # quarter turns; with data.flip, all eight orientations
    "data.recolour": Field(False, FLAG),  # shuffled channels and negatives, where data.degrade allows them
    "data.buckets": Field((), kinds.SHAPES),  # shapes to train at; batch_size then counts images of image_size
    "data.held_out_share": Field(0.05, SHARE),  # if the data has no held-out split of its own
    "data.condition": Field("auto", one_of("auto", "captions", "labels", "folders", "none")),  # auto: the first found
    "data.splits": Field("auto", one_of("auto", "folders", "held_out", "none")),  # which folders' names are splits
    "data.rules": Field(2, one_of(1, 2)),  # for reading folders; runs of format 1 keep the rules that they began with
    "data.workers": Resumable(-1, kinds.WORKERS, limits.WORKERS),  # decoding processes
    # The loss of TiM and of the any-step bridge. The defaults differ from PAPER_LOSS as docs/recipe.md measures.
    "transport": Inherited("ot_fm(mean=-0.6, std=1.2)", TEXT),  # see tim/transports.py
    "output": Inherited("bounded", TEXT),  # the picture that f implies; `image` leaves its range free; `direct` is f
    "top_noise": Field("auto", kinds.NUMBER_OR_AUTO),  # σ / α where jumps start; 0 is the top; see tim/conversion.py
    "objective": Field("improved", TEXT),  # transition, diffusion, consistency, meanflow, ctm, pcm, shortcut
    "derivative": Field("jvp", TEXT),  # or dde(epsilon=0.005)
    "weighting": Field("sqrt('tan')", TEXT),  # reciprocal, soft_min_snr, sqrt, square, uniform; of t, odds or tan
    "loss_terms": Field("none", TEXT),  # added to any method's loss, as in first(weight=0.1) + second
    # Optimising
    "optimizer": Field("muon", TEXT),  # muon, adamw, radam
    "learning_rate": Resumable(1e-3, kinds.POSITIVE),
    "schedule": Resumable("linear", TEXT),  # linear, constant
    "clip_norm": Field(1.0, kinds.OPTIONAL_NUMBER),  # 0 does not clip
    "ema": Field(0.9999, SHARE),  # the decay that the average warms up to
    # The devices
    "precision": Resumable("bfloat16", one_of(*PRECISIONS)),
    "parallel": Resumable("mesh", TEXT),  # mesh, mesh(fsdp=N), pmap
    "accumulate": Resumable(1, POSITIVE_COUNT, limits.BATCH),  # microbatches in a step
    "remat": Resumable(False, one_of(False, "elementwise", True)),  # recomputes all but the products, or whole blocks
    # What a run writes
    "log_every": Resumable(100, kinds.PERIOD),
    "checkpoint_every": Resumable(2000, kinds.PERIOD),
    "keep_checkpoints": Resumable(2, POSITIVE_COUNT),
    "profile_step": Resumable(0, kinds.PERIOD_OR_NEVER),  # if set, traces five steps from this one for TensorBoard
    "sampler": Resumable("auto", TEXT),  # auto is the one that suits the objective
    "sample_every": Resumable(2000, kinds.PERIOD_OR_NEVER),  # 0 writes no grids
    "sample_steps": Resumable((1, 2, 4, 8), kinds.STEP_COUNTS, limits.SAMPLING_STEPS),
    "evaluate_every": Resumable(0, kinds.PERIOD_OR_NEVER),  # 0 does not evaluate during training
    "evaluate_steps": Resumable((1, 2, 4, 8), kinds.STEP_COUNTS, limits.SAMPLING_STEPS),
    "evaluate_count": Resumable(5000, COUNT, limits.IMAGES),
    "evaluate_split": Resumable("held_out", one_of("held_out", "train")),  # the papers score against train
    "features": Resumable("auto", TEXT),  # pixels, pyramid, inception, dinov2; auto goes by the images
}

_TIM = {
    "pipeline": Inherited("tim", TEXT),
    "network": Inherited("dit_s(patch=4, positions=True)", TEXT),  # dit_tiny to dit_xl, dit(width, depth, heads), unet
    "condition_dropout": Field(0.1, SHARE),
    "guidance": Resumable(1.0, NUMBER),
    "guidance_interval": Resumable((0.0, 1.0), kinds.INTERVAL),  # in unit time, ends included
    "model_guidance": Field("none", TEXT),  # or ema(scale=1.75, start=100000, low=0.3, high=0.8)
    "paths": Field("none", TEXT),  # with no data.source, own learns jumps from the ODE paths of init_from
    "autoencoder": Inherited("none", TEXT, movable=True),  # none, sd_vae, dc_ae
    "autoencoder_precision": Resumable("float32", one_of(*PRECISIONS)),  # bfloat16 is faster, and far less exact
    "repa": Field("none", TEXT, movable=True),  # none, dinov2
    "repa_layer": Field(0, COUNT),  # 0 is the network's choice: a third of a DiT's depth, or a UNet's middle
    "repa_hidden": Field(2048, COUNT, limits.WIDTH),
    "repa_weight": Field(1.0, NUMBER),
    "text_encoder": Inherited("transformers('google/flan-t5-base', length=64)", TEXT, movable=True),  # for captions
    "pad_empty_caption": Field(False, FLAG),  # to each prompt's length, unmasked, as the official samplers do
    "time_shift_base": Field(0, COUNT, limits.WIDTH),  # if set, the image side at which times are not shifted
}

_BRIDGE = {
    "pipeline": Inherited("bridge", TEXT),
    "method": Inherited("anystep", one_of("anystep", "residual", "sdb")),  # only sdb reads the fields from `path` on
    "network": Inherited("unet(channels=64)", TEXT),
    "detail_network": Inherited("local(channels=32, blocks=2, patch=4)", TEXT),  # the residual method's flow and finish
    "data.degrade": Field("auto", TEXT),
    "dropout": Field(0.0, SHARE),  # in the UNet
    "path": Inherited("linear", TEXT),  # linear, ddbm_ve, ddbm_vp, i2sb, edm, trigflow
    "preconditioning": Inherited("paper", TEXT),  # paper, ddbm, or estimated from the data
    "prediction": Inherited("x0", TEXT),  # or score
    "base_noise": Field(0.0, NUMBER),  # the paper's b
}

FIELDS = {"tim": _SHARED | _TIM, "bridge": _SHARED | _BRIDGE}
PAPER_LOSS: dict[str, object] = {
    "transport": "ot_fm",
    "output": "direct",
    "objective": "transition",
    "derivative": "dde",
}


def tim(**overrides: object) -> Config:
    return updated(_defaults("tim"), **overrides)


def bridge(**overrides: object) -> Config:
    return updated(_defaults("bridge"), **overrides)


def updated(config: Config, **overrides: object) -> Config:
    """Changes fields that exist. `data={...}` changes only the fields that it names."""
    config.lock().update(overrides)
    return config


def _defaults(pipeline: str) -> Config:
    config = ConfigDict({"data": {}}, type_safe=False)
    config.update_from_flattened_dict({name: field.default for name, field in FIELDS[pipeline].items()})
    return config
