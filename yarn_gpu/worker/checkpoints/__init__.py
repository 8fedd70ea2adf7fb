"""A worker's part in each save, for scripts that use the library and for those that do not."""
