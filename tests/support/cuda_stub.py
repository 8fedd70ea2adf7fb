"""Stands in for the few calls of the CUDA driver that doctor's test gang makes.

CUDA_STUB holds cuInit's error, the error of opening a GPU, the compute mode, and how many of the
GPUs in CUDA_VISIBLE_DEVICES are missing.
"""

import shutil
import subprocess

from harness import need

_SOURCE = r"""
#include <stdlib.h>
static int setting(int position) {
  char *text = getenv("CUDA_STUB");
  int value = 0;
  while (text && position-- >= 0) value = strtol(text, &text, 10);
  return value;
}
int cuInit(unsigned flags) { return setting(0); }
int cuDeviceGetCount(int *count) {
  *count = 1 - setting(3);
  for (char *at = getenv("CUDA_VISIBLE_DEVICES"); *at; at++) *count += *at == ',';
  return 0;
}
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = setting(2);
  return attribute != 20;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return setting(1); }
int cuDevicePrimaryCtxRelease(int device) { return 0; }
"""


def build(folder):
    need(shutil.which("cc"), "a C compiler")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return folder
