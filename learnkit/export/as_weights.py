from learnkit.export.load import export_as_state

__all__ = ["export_as_state"]
