// Reads buffers of CUPTI's records, as a profiler does. With STAND_IN it is CUPTI itself.
#include <stdint.h>
#include <stdio.h>

typedef struct {
  uint32_t kind, function;
  uint64_t start, end;
  uint32_t process, thread, correlation, result;
} Record;
int cuptiActivityGetNextRecord(Record* buffer, size_t size, Record** record);

#ifdef STAND_IN
int cuptiActivityGetNextRecord(Record* buffer, size_t size, Record** record) {
  *record = *record ? *record + 1 : buffer;
  return *record == buffer + size / sizeof(Record);
}
#else
enum { kDriver = 4, kRuntime = 5, kKernel = 10 };
#define RECORD(kind, name, thread, correlation) {kind, name, name, 0, 0, thread, correlation, 0}

void print(Record* buffer, size_t size) {
  for (Record* each = NULL; !cuptiActivityGetNextRecord(buffer, size, &each);)
    putchar(each->function);
  putchar('\n');
}

// Capitals name the records that should be seen.
int main(void) {
  Record first[] = {RECORD(kRuntime, 'a', 1, 4), RECORD(kDriver, 'B', 2, 5),
                    RECORD(kDriver, 'c', 1, 4),  RECORD(kKernel, 'D', 1, 4),
                    RECORD(kRuntime, 'E', 1, 4), RECORD(kDriver, 'F', 1, 6)};
  Record second[] = {RECORD(kRuntime, 'g', 1, 6), RECORD(kRuntime, 'H', 1, 7)};
  print(first, sizeof first), print(first, sizeof first), print(second, sizeof second);
}
#endif
