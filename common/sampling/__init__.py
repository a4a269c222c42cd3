"""From weights and requests to images."""
