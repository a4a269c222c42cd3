import os

os.environ["JAX_PLATFORMS"] = os.environ.get("ANYSTEP_TEST_PLATFORM", "cpu")
os.environ["NO_GCE_CHECK"] = "true"  # keeps TFDS off the network
