"""Gets a master its containers, from YARN through skein or as local processes."""
