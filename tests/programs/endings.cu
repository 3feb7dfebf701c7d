// Makes 32 writes, then ends in the way that its argument names.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

__global__ void fill(int* data) { data[threadIdx.x] = 1; }

void launch() {
  int* data;
  cudaMalloc(&data, 32 * sizeof(int));
  fill<<<1, 32>>>(data);
}

int main(int argc, char** argv) {
  std::string how = argc > 1 ? argv[1] : "";
  launch();
  if (how == "unsynchronised") return 0;
  cudaDeviceSynchronize();
  if (how == "status") return 7;
  if (how == "abort") abort();
  if (how == "crash") *static_cast<volatile int*>(nullptr) = 1;
  if (how == "_exit") _exit(0);
  if (how == "exec") execl("/bin/true", "true", nullptr);
  if (how == "reset") {
    cudaDeviceReset();
    launch();
    cudaDeviceReset();
  }
  if (how == "fork") {
    if (!fork()) exit(0);
    wait(nullptr);
  }
  if (how == "hang") {
    if (pid_t child = fork()) {
      printf("%d %d\n", getpid(), child);
      fflush(stdout);
    } else {
      setsid();
      signal(SIGTERM, SIG_IGN);
    }
    sleep(600);
  }
  for (int index = 1; index < argc; ++index) printf("[%s]", argv[index]);
}
