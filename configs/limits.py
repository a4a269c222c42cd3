"""The largest sizes that are taken. Each is far above real use, so that a slip is refused instead of tried for ever."""

SAMPLING_STEPS = 100_000
IMAGES = 100_000_000
IMAGES_ON_A_SHEET = 4096
TRAINING_STEPS = 2**31 - 1
BATCH = 2**20
SIDE = 16_384
WORKERS = 1024
DEPTH = 256  # a DiT's blocks, or a UNet's over all its levels
WIDTH = 65_536  # channels, or tokens of text
CHANNELS = 4096
CLASSES = 2**20
CAPTION_BYTES = 2**20  # also a line of prompts or metadata
SCALE = 64  # between the sides of a target and its source
