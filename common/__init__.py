"""What the pipelines share: the trainer, sharding, storage, layers and evaluation."""
