"""Each file defines `get_config()`. `base` holds every field and its default."""
