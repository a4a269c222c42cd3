"""Runs gcp-storage-emulator, with the two things that it lacks for many hosts."""

import http.server
import sys

from gcp_storage_emulator.handlers import objects


def download(request, response, storage, *args, plain=objects.download, **kwargs):
    """TensorStore cannot update an object whose generation it was not told."""
    plain(request, response, storage, *args, **kwargs)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


if __name__ == "__main__":
    objects.download = download
    http.server.HTTPServer.request_queue_size = 4096  # it answers one request at a time
    from gcp_storage_emulator.server import create_server

    create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").run()
