__device__ int twice(const int* value) { return 2 * *value; }
