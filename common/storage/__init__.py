"""What is kept on disks and in buckets: workdirs, exports, weights and outputs."""
