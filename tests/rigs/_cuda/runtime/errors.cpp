// Statuses, and the reasons that CuPy puts in its messages.

#include <cstdarg>
#include <cstdio>

#include "runtime.h"

static thread_local Error last_error;

Error error(cudaError_t status, const char* format, ...) {
  char reason[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  return {status, reason};
}

void require(bool condition, cudaError_t status, const char* reason) {
  if (!condition) throw Error{status, reason};
}

int explain(int status, const char* reason) {
  last_error = {cudaError_t(status), reason};
  return status;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == last_error.status ? last_error.reason.c_str() : "no reason is known";
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = cudaGetErrorString(cudaError_t(status));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  static thread_local char text[32];
  snprintf(text, sizeof text, "CUDA_ERROR_%d", status);
  *name = text;
  return CUDA_SUCCESS;
}
