"""Where arrays live: meshes of devices, and jobs of many hosts."""
