"""Lists the files that a source of `runtime.files` stands for, and caches them on a node."""
