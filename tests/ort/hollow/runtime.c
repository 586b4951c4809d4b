/* The calls whose answers the provider reads. Every other one is noted, and succeeds. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

#define MOST 200000

static FILE *notes;
static struct { const void *address; const char *name; } kernels[MOST];
static struct { void *address; size_t size; } blocks[MOST];
static int kernel_count, block_count;
size_t held_bytes;
int gpu_arch = 86;

void take_notes(const char *path) {
    if (notes) fclose(notes);
    notes = path ? fopen(path, "w") : NULL;
}

int note(const char *call, const char *detail) {
    if (notes) fprintf(notes, "%s%s\n", call, detail);
    return 0;
}

/* Kernels */

static void *launch_stream;
void *__cudaRegisterFatBinary(void *binary) { return calloc(1, 8); }
void __cudaRegisterFunction(void *binary, const void *address, char *device_name, const char *name) {
    kernels[kernel_count].address = address;
    kernels[kernel_count++].name = name;
}
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    launch_stream = stream;
    return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *stream = launch_stream;
    return 0;
}
int __cudaGetKernel(const void **kernel, const void *address) { *kernel = address; return 0; }
int cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
    if (!stream) note("default stream", "");
    for (int i = 0; i < kernel_count; i++)
        if (kernels[i].address == address) return note("kernel ", kernels[i].name);
    return note("unknown kernel", "");
}
__attribute__((alias("cudaLaunchKernel"))) int __cudaLaunchKernel();

/* Memory, which nothing touches */

int cudaMalloc(void **address, size_t size) {
    *address = mmap(NULL, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    blocks[block_count].address = *address;
    held_bytes += blocks[block_count++].size = size;
    return note("cudaMalloc", "");
}
int cudaFree(void *address) {
    for (int i = 0; i < block_count; i++)
        if (blocks[i].address == address) {
            held_bytes -= blocks[i].size;
            blocks[i] = blocks[--block_count];
        }
    return note("cudaFree", "");
}
int cudaMallocHost(void **address, size_t size) { *address = malloc(size); return note("cudaMallocHost", ""); }
__attribute__((alias("cudaMallocHost"))) int cudaHostAlloc();
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
    return note(kind == cudaMemcpyDeviceToDevice && stream ? "copy" : "copy through the host", "");
}
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 8UL << 30; return 0; }

/* The device */

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *index) { *index = 0; return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    struct cudaDeviceProp ours = {
        .major = gpu_arch / 10, .minor = gpu_arch % 10, .warpSize = 32, .multiProcessorCount = 68,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1536, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535}, .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 99 << 10, .sharedMemPerMultiprocessor = 100 << 10,
    };
    /* Older releases of CUDA have a shorter struct. */
    memcpy(properties, &ours, offsetof(struct cudaDeviceProp, reservedSharedMemPerBlock));
    return 0;
}
__attribute__((alias("cudaGetDeviceProperties"))) int cudaGetDeviceProperties_v2();
int cudaDeviceGetAttribute(int *value, int attribute, int index) { *value = 99 << 10; return 0; }
const char *cudaGetErrorString(int error) { return "hollow"; }

/* cuDNN, which has one engine for every convolution */

enum { EXECUTION_PLAN = 5, HEURISTIC_RESULTS = 202, INT64 = 3, DESCRIPTOR = 15, INT32 = 23, CHAR = 24 };

size_t cudnnGetVersion(void) { return 91000; }
const char *cudnnGetErrorString(int error) { return "hollow"; }
int cudnnBackendCreateDescriptor(int type, void **descriptor) {
    *descriptor = calloc(1, 8);
    return type == EXECUTION_PLAN ? note("plan", "") : 0;
}
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values) {
    if (count) *count = name == HEURISTIC_RESULTS || (type == DESCRIPTOR && room == 1);
    if (values && room) memset(values, 0, type == INT64 ? 8 : type == INT32 ? 4 : type == CHAR);
    return 0;
}
int cudnnGetConvolutionForwardAlgorithm_v7(void *handle, void *x, void *w, void *conv, void *y, int room,
                                           int *count, int *algorithm) {
    *count = 1;
    memset(algorithm, 0, 48);
    return note("plan", "");
}

#define CREATES(name) int name(void **handle) { *handle = calloc(1, 64); return note(#name, ""); }
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaEventCreateWithFlags)
CREATES(cublasCreate_v2)
CREATES(cudnnCreate)
CREATES(cudnnCreateTensorDescriptor)
CREATES(cudnnCreateFilterDescriptor)
CREATES(cudnnCreateConvolutionDescriptor)
