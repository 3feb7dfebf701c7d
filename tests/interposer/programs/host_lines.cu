// Makes the faults that its arguments name. Comments mark the lines that tests expect.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <thread>

#define APART __attribute__((noinline, noclone))

__global__ void fill(int* data, int at) { data[at] = 1; }  // the store

template <class T>
static __global__ void clear(T* data, int at) {
  data[at] = 0;
}

extern "C" __global__ void mark(int* data, int at) { data[at] = 2; }

APART int* allocate(size_t count) {
  int* data;
  cudaMalloc(&data, count * sizeof(int));  // the allocation
  return data;
}

APART void free_twice() {
  int* data = allocate(4);  // allocates to free twice
  cudaFree(data);           // the first free
  cudaFree(data);           // the second free
  cudaGetLastError();
}

APART void copy_too_much() {
  int host[8] = {}, *data = allocate(4);
  cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice);  // the long copy
  cudaFree(data);
  cudaGetLastError();
}

// The two stacks have one depth, and differ only in their outer frames.
APART void leak() {
  for (int round = 0; round < 3; ++round) {
    allocate(1);  // one leak
    allocate(2);  // another leak
  }
}

APART void overrun() {
  int* data = allocate(4);  // allocates to overrun
  fill<<<1, 1>>>(data, 0);  // the good launch
  cudaDeviceSynchronize();
  fill<<<1, 1>>>(data, 4);   // launches a function
  clear<<<1, 1>>>(data, 4);  // launches a template
  mark<<<1, 1>>>(data, 4);   // launches a C function
  cudaDeviceSynchronize();
  cudaFree(data);
  cudaGetLastError();
}

APART void overrun_among_others() {
  int* data = allocate(4);
  fill<<<1, 1>>>(data, 0);
  fill<<<1, 1>>>(data, 4);
  cudaDeviceSynchronize();
  cudaFree(data);
}

APART void leak_in_library(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  reinterpret_cast<void (*)()>(dlsym(library, "keep"))();  // calls the library
  dlclose(library);
}

int main(int count, char** words) {
  for (char** word = words + 1; word < words + count; ++word) {
    if (!strcmp(*word, "free")) free_twice();  // main frees
    if (!strcmp(*word, "copy")) copy_too_much();
    if (!strcmp(*word, "leak")) leak();
    if (!strcmp(*word, "thread")) std::thread(free_twice).join();
    if (!strcmp(*word, "overrun")) overrun();  // main overruns
    if (!strcmp(*word, "others")) overrun_among_others();
    if (strstr(*word, ".so")) leak_in_library(*word);
  }
}
