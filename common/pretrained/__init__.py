"""Frozen networks that load their publishers' weights: autoencoders, DINOv2 and text encoders."""
