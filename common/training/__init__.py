"""The one trainer: its step, loop, optimisers, checkpoints and writers."""
