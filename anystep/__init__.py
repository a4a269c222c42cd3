"""anystep."""
