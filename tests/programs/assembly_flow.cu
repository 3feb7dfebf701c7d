// Inline PTX whose accesses depend on its branches, its arithmetic and other statements' registers.
#include <cstdio>

extern "C" {
__device__ int named[4];
}

__global__ void flow(int* data) {
  // clang-format off
  asm volatile("{.reg .pred p; setp.ge.u32 p, %1, 5; @p bra past; st.global.u32 [%0], 1; past:}" ::"l"(data + threadIdx.x), "r"(threadIdx.x));  // => write global 4 x 5
  asm volatile("{.reg .pred p; .reg .u64 a; add.u64 a, %0, 256; setp.lt.u32 p, %1, 3; @p bra other; st.global.u8 [a], 2; bra end; other: st.global.u16 [a], 3; end: st.global.u32 [a+256], 4;}" ::"l"(data + threadIdx.x), "r"(threadIdx.x));  // => write global 1 x 29; write global 2 x 3; write global 4 x 32
  asm volatile("{.reg .u64 a; .reg .u32 i; .reg .pred p; mov.u32 i, %%tid.x; shr.u32 i, i, 1; setp.eq.u32 p, i, 0; selp.b32 i, -1, i, p; mad.wide.s32 a, i, 4, %0; red.global.add.u32 [a], 1;}" ::"l"(data + 200));  // => atomic global 4 x 32
  asm volatile(".reg .pred is_odd; .reg .u64 kept;");
  asm volatile("setp.ne.u32 is_odd, %0, 0; mov.u64 kept, %1;" ::"r"(threadIdx.x % 2), "l"(data + 224 + threadIdx.x));
  asm volatile("@is_odd st.global.u32 [kept], 5;");  // => write global 4 x 16
  asm volatile("red.global.add.u32 [named + 4], 1;");  // => atomic global 4 x 32
  // clang-format on
}

int main() {
  int *data, got[256];
  cudaMalloc(&data, sizeof got), cudaMemset(data, 0, sizeof got);
  flow<<<1, 32>>>(data);
  cudaMemcpy(got, data, sizeof got, cudaMemcpyDeviceToHost), cudaFree(data);
  cudaMemcpyFromSymbol(got + 255, named, 4, 4);
  for (int index : {4, 5, 66, 67, 128, 199, 200, 215, 224, 225, 255}) printf("%d ", got[index]);
}
