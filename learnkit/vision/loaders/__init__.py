"""From folders, tables and lists of image files to DataLoaders."""
