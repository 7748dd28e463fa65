"""Figures, plots and captions. matplotlib is imported only when something is drawn."""
