"""Loaders and datasets of texts, from tables, files and lists."""
