# The first of three jobs that can be queued at once, as docs/data.md shows. They need torch,
# transformers, pyarrow, fsspec and hdfs-native: name an environment under `runtime` if the nodes
# lack them. The folder on HDFS is named in all three files.
name: prepare
command: python prepare.py hdfs:///tmp/reviews-example
resources: {gpus: 0}
