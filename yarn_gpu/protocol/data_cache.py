"""The variables through which a backend tells workers where and how much they may cache."""

# The cache's folder on the local backend. On YARN, each of the node's disks has one.
FOLDER_VARIABLE = "YARN_GPU_DATA_CACHE"
# How full a disk may get, in percent. YARN stops using a disk that is fuller.
MAX_PERCENT_VARIABLE = "YARN_GPU_MAX_DISK_PERCENT"
