"""Kinds of target, their labels and their usual losses."""
