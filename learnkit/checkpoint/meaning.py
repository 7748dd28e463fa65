"""Import from `schema` instead."""

from learnkit.checkpoint.schema import conflicts, data_schema, vocabularies

__all__ = ["conflicts", "data_schema", "vocabularies"]
