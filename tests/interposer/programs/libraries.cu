// Profiles itself with CUPTI while it calls cuBLAS, at last on freed memory if it has an argument.
#include <cublas_v2.h>
#include <cupti.h>

#include "../../memcheck/programs/require.h"

__global__ void fill(float* values) { values[threadIdx.x] = 1; }

int launches_begun, kernels_timed;

void on_call(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void* data) {
  launches_begun += static_cast<const CUpti_CallbackData*>(data)->callbackSite == CUPTI_API_ENTER;
}

void give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(aligned_alloc(8, *size = 1 << 20)), *most_records = 0;
}

void take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t size) {
  for (CUpti_Activity* record = nullptr; !cuptiActivityGetNextRecord(buffer, size, &record);)
    ++kernels_timed;
  free(buffer);
}

int main(int count, char**) {
  CUpti_SubscriberHandle subscriber;
  REQUIRE(!cuptiSubscribe(&subscriber, on_call, nullptr));
  REQUIRE(!cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                               CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
  REQUIRE(!cuptiActivityRegisterCallbacks(give_buffer, take_buffer));
  REQUIRE(!cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
  cublasHandle_t blas;
  float *values, *copy, factor = 3, last = 0;
  REQUIRE(!cublasCreate(&blas) && !cudaMalloc(&values, 128) && !cudaMalloc(&copy, 128));
  fill<<<1, 32>>>(values);
  REQUIRE(!cublasScopy(blas, 32, values, 1, copy, 1) && !cublasSscal(blas, 32, &factor, copy, 1));
  REQUIRE(!cudaMemcpy(&last, copy + 31, sizeof last, cudaMemcpyDeviceToHost) && last == 3);
  REQUIRE(!cudaFree(values) && !cudaFree(copy));
  if (count > 1) cublasSscal(blas, 32, &factor, copy, 1);  // scales what is freed
  REQUIRE(!cudaDeviceSynchronize() && !cuptiActivityFlushAll(1));
  REQUIRE(launches_begun >= 1 && kernels_timed >= 3);
}
