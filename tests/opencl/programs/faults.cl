// With `by` 0 every access is in bounds. With 1, each marked line has one work-item that is not.
typedef struct {
  float a, b, c;
} Triple;
constant float table[32] = {1};

__attribute__((noinline)) float get(global float* from, int i) {
  return from[i];  // => read, global buffer 'x'
}

kernel void overruns(global float* x, global float* y, local float* l, constant float* c, int by) {
  int i = get_global_id(0), far = i + by;
  local float tile[32];
  float own[32] = {0}, sum = 0;
  sum += x[far];  // => read, global buffer 'x'
  y[i - by] = 1;  // => write, global buffer 'y'
  l[far] = 2;  // => write, local buffer 'l'
  tile[far] = 3;  // => write, local variable 'tile'
  sum += c[far];  // => read, constant buffer 'c'
  sum += table[far];  // => read, constant variable 'table'
  own[far] = 4;  // => write, private variable
  sum += get(x, far);
  sum += (i % 2 ? x : y + 0)[far];  // => read, global buffer 'x'
  if (i < 8) sum += vload4(i, x + by).x;  // => read, global buffer 'x'
  if (i == 0) sum += vload2(15 + by, c).x;  // => read, constant buffer 'c'
  atomic_inc((global int*)x + 32 * (i == 0) * by);  // => atomic, global buffer 'x'
  if (i == 0) ((global Triple*)x)[9 + by] = ((global Triple*)y)[0];  // => write, global buffer 'x'
  global float* stored[2] = {x, y};
  sum += stored[i % 2][far];  // => read, global buffer 'y'
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  event_t done = async_work_group_copy(tile, y + by, 32, 0);  // => read, global buffer 'y'
  wait_group_events(1, &done);
  y[i] = sum + own[i];
}

kernel void spill(global int* first, global int* second) {
  // From one buffer, right into the other.
  first[((long)second - (long)first) / 4 + get_global_id(0)] = 7;
}

kernel void misaligned(global char* bytes) { *(global int*)(bytes + 2) = -1; }

kernel void through(global int* place) { place[get_global_id(0)] = 1; }

kernel void forged(global long* addresses) {
  if (get_global_id(0)) *(global int*)addresses[0] = 1;  // never reached with one work-item
}

kernel void wrapped(global int* places, uint row, uint stride) {
  uint start = row * stride;
  places[start + 1] = 1;
}
