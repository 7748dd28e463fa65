"""CSV files and DataFrames, for all three applications."""
