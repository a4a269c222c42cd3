"""Scores for sets of images, and tables and plots over runs."""
