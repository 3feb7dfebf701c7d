// Calls NVRTC as programs do: by its name, and through dlsym. With STAND_IN it is NVRTC itself.
#include <dlfcn.h>
#include <stdio.h>

int nvrtcCompileProgram(void* program, int count, const char* const* options);

#ifdef STAND_IN
int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  printf("release %d, %s:", STAND_IN, (const char*)program);
  for (int i = 0; i < count; ++i) printf(" %s", options[i]);
  puts("");
  return STAND_IN;
}
#else
int main(int count, char** libraries) {
  const char* options[] = {"-arch=sm_90", "-G"};
  int sum = nvrtcCompileProgram("none", 0, NULL) + nvrtcCompileProgram("debug", 2, options);
  for (int i = 1; i < count; ++i) {
    __typeof__(&nvrtcCompileProgram) found =
        dlsym(dlopen(libraries[i], RTLD_NOW), "nvrtcCompileProgram");
    sum += found("looked up", 1, options);
  }
  printf("%d\n", sum);
}
#endif
