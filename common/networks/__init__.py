"""The protocol that a network follows, the DiT, the UNet and their layers."""
