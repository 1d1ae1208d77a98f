/* Trains one instance from device memory and another from the host's, which must agree. Exits with
 * the line of the first check that fails. */
#include <cuda.h>
#include <math.h>
#include <string.h>

#include "model.h"

#define CHECK(condition) \
  if (!(condition)) return __LINE__

static CUstream stream;

/* The copy is still queued on the caller's stream when the library is given the buffer. */
static onnxc_buffer upload(const void* values, size_t bytes) {
  void* pinned;
  CUdeviceptr address;
  cuMemAllocHost(&pinned, bytes);
  cuMemAlloc(&address, bytes);
  cuMemcpyHtoDAsync(address, memcpy(pinned, values, bytes), bytes, stream);
  return (onnxc_buffer){(void*)address, bytes};
}

static int holds(onnxc_buffer device, const void* values) {
  char fetched[256];
  cuMemcpyDtoHAsync(fetched, (CUdeviceptr)device.data, device.bytes, stream);
  return memcmp(fetched, values, device.bytes) == 0;
}

int main(void) {
  onnxc_instance *device, *host;
  CHECK(onnxc_create(&model_model, NULL, &device) == ONNXC_OK);
  CHECK(onnxc_create(&model_model, NULL, &host) == ONNXC_OK);
  CUcontext context;
  CHECK(!cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent(context));
  CHECK(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  float x[12] = {5, 0, 0, 1, 0, 5, 0, 1, 0, 0, 5, 1}, y[9] = {0}, z[3] = {0},
        b[5] = {1, 2, 3, 4, 5};
  int64_t labels[3] = {2, -100, 1};
  onnxc_buffer here[] = {{x, sizeof x}, {labels, sizeof labels}};
  onnxc_buffer there[] = {upload(x, sizeof x), upload(labels, sizeof labels)};
  onnxc_buffer bias = upload(b, sizeof b);
  CHECK(onnxc_write(device, ONNXC_PARAMETER, "b", bias.data, sizeof b) == ONNXC_OK);
  CHECK(onnxc_write(host, ONNXC_PARAMETER, "b", b, sizeof b) == ONNXC_OK);
  CHECK(onnxc_step(device, there, 2, NULL) == ONNXC_OK);
  CHECK(onnxc_step(device, (onnxc_buffer[]){upload(x, sizeof x), here[1]}, 2, NULL) == ONNXC_OK);
  for (int step = 0; step < 2; ++step) CHECK(onnxc_step(host, here, 2, NULL) == ONNXC_OK);

  /* None of these may change the weights. Tanh would hide the infinity from the loss. */
  x[5] = INFINITY, labels[1] = 3;
  CHECK(onnxc_step(device, (onnxc_buffer[]){upload(x, sizeof x), there[1]}, 2, NULL) ==
        ONNXC_BAD_VALUE);
  CHECK(strstr(onnxc_last_error(), "\"x\""));
  CHECK(onnxc_step(device, (onnxc_buffer[]){there[0], upload(labels, sizeof labels)}, 2, NULL) ==
        ONNXC_BAD_VALUE);
  CHECK(onnxc_step(device, (onnxc_buffer[]){{bias.data, sizeof x}, there[1]}, 2, NULL) ==
        ONNXC_BAD_ARGUMENT);
  x[5] = 5;

  onnxc_buffer results[] = {there[0], upload(y, sizeof y), {z, sizeof z}};
  CHECK(onnxc_predict(device, results, 3) == ONNXC_OK);
  CHECK(onnxc_predict(host, (onnxc_buffer[]){here[0], {y, sizeof y}, {z, sizeof z}}, 3) ==
        ONNXC_OK);
  CHECK(y[8] != 0 && holds(results[1], y));
  CHECK(onnxc_read(device, ONNXC_PARAMETER, "b", bias.data, sizeof b) == ONNXC_OK);
  CHECK(onnxc_read(host, ONNXC_PARAMETER, "b", b, sizeof b) == ONNXC_OK);
  CHECK(b[0] != 1 && holds(bias, b));

  /* An instance takes the thread's current GPU, and no other GPU's memory. */
  onnxc_instance* second;
  CHECK(!cuDevicePrimaryCtxRetain(&context, 1) && !cuCtxPushCurrent(context));
  CHECK(onnxc_create(&model_model, NULL, &second) == ONNXC_OK);
  CHECK(onnxc_step(second, there, 2, NULL) == ONNXC_BAD_ARGUMENT);
  CHECK(strstr(onnxc_last_error(), "memory of GPU 0, but the instance was created on GPU 1"));
  onnxc_destroy(second);
  onnxc_destroy(device);
  onnxc_destroy(host);
  return 0;
}
