/* Stands in for the driver's libnvidia-ml.so.1, under NVML's own Python binding.
 *
 * A query about device N is answered from the file $NVML_STUB/N.QUERY, read at each call, and one
 * about no device from all.QUERY. It holds numbers, "error CODE" or "block". Without it the query
 * is not supported. Device N has the UUID GPU-N, and N counts from 1. Its MIG instances are the
 * devices from 100 * N on, with UUIDs such as MIG-100. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long number;
enum { UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
static _Atomic int users;

/* The last answer, as it was written. */
static _Thread_local char text[128];

static int ask(long device, const char *query, number *n, int without_file) {
    char path[4096];
    text[0] = 0;
    int code;
    if (!users && strncmp(query, "init", 4)) return UNINITIALIZED;
    if (device) snprintf(path, sizeof path, "%s/%ld.%s", getenv("NVML_STUB"), device, query);
    else snprintf(path, sizeof path, "%s/all.%s", getenv("NVML_STUB"), query);
    FILE *file = fopen(path, "r");
    if (!file) return without_file;
    fgets(text, sizeof text, file);
    fclose(file);
    while (!strncmp(text, "block", 5)) pause();
    if (sscanf(text, "error %d", &code) == 1) return code;
    sscanf(text, "%llu %llu %llu %llu", n, n + 1, n + 2, n + 3);
    return 0;
}

#define ASK(device, query, without_file) \
    number n[4] = {0}; \
    int code = ask(device, query, n, without_file); \
    if (code) return code

int nvmlInitWithFlags(unsigned flags) { ASK(0, "init", 0); users++; return 0; }
/* Only PyTorch calls this one. It would go on to use CUDA, so a test must ask for that. */
int nvmlInit(void) { ASK(0, "init_for_torch", NOT_SUPPORTED); users++; return 0; }
int nvmlShutdown(void) { ASK(0, "shutdown", 0); users--; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { ASK(0, "count", 0); *count = n[0]; return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
    ASK(index + 1, "handle", 0);
    *device = index + 1;
    return 0;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *device) {
    if (sscanf(uuid, "%*3s-%ld", device) != 1) return NOT_FOUND;
    ASK(*device, "by_uuid", 0);
    return 0;
}
int nvmlDeviceGetUUID(long device, char *out, unsigned size) {
    ASK(device, "uuid", 0);
    return snprintf(out, size, "%s-%ld", device < 100 ? "GPU" : "MIG", device) < 0;
}
int nvmlDeviceGetName(long device, char *out, unsigned size) {
    ASK(device, "name", NOT_SUPPORTED);
    return snprintf(out, size, "%s", text) < 0;
}
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return snprintf(out, size, "a stand-in") < 0;
}
int nvmlDeviceGetMigMode(long device, unsigned *current, unsigned *pending) {
    ASK(device, "mig", NOT_SUPPORTED);
    *current = n[0], *pending = n[1];
    return 0;
}
int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned slot, long *instance) {
    ASK(100 * device + slot, "handle", NOT_FOUND);
    *instance = 100 * device + slot;
    return 0;
}
/* In MiB: the total, what programs use, and what the driver reserves. */
int nvmlDeviceGetMemoryInfo(long device, number *out) {
    ASK(device, "memory", NOT_SUPPORTED);
    out[0] = n[0] << 20, out[2] = (n[1] + n[2]) << 20, out[1] = out[0] - out[2];
    return 0;
}
int nvmlDeviceGetMemoryInfo_v2(long device, number *out) {
    number unused[4];
    if (ask(0, "memory_v2", unused, 0)) return NOT_SUPPORTED;
    ASK(device, "memory", NOT_SUPPORTED);
    out[1] = n[0] << 20, out[2] = n[2] << 20, out[4] = n[1] << 20;
    out[3] = out[1] - out[2] - out[4];
    return 0;
}
/* The MiB of one program that draws. */
int nvmlDeviceGetGraphicsRunningProcesses_v3(long device, unsigned *count, number *programs) {
    ASK(device, "graphics", NOT_SUPPORTED);
    *count = 1;
    if (!programs) return TOO_SMALL;
    programs[1] = n[0] << 20;
    return 0;
}
int nvmlDeviceGetUtilizationRates(long device, unsigned *out) {
    ASK(device, "busy", NOT_SUPPORTED);
    out[0] = n[0];
    return 0;
}
/* Corrected since the last reset and ever, then uncorrected since the last reset and ever. */
int nvmlDeviceGetTotalEccErrors(long device, int uncorrected, int ever, number *count) {
    ASK(device, "ecc", NOT_SUPPORTED);
    *count = n[2 * uncorrected + ever];
    return 0;
}
/* Rows remapped for corrected and for uncorrected errors, whether one is pending, and one failed. */
int nvmlDeviceGetRemappedRows(long device, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    ASK(device, "rows", NOT_SUPPORTED);
    *a = n[0], *b = n[1], *c = n[2], *d = n[3];
    return 0;
}
int nvmlDeviceGetComputeMode(long device, unsigned *mode) {
    ASK(device, "mode", NOT_SUPPORTED);
    *mode = n[0];
    return 0;
}
/* The device at the other end of its NVLink. */
int nvmlDeviceGetP2PStatus(long device, long other, int kind, unsigned *status) {
    ASK(device, "nvlink", NOT_SUPPORTED);
    *status = kind == 2 /* NVLink */ && n[0] == other ? 0 : 5 /* not supported */;
    return 0;
}
int nvmlDeviceGetTopologyCommonAncestor(long device, long other, unsigned *level) {
    ASK(device, "topology", NOT_SUPPORTED);
    *level = n[0];
    return 0;
}
