// Loads each file in a context of its own, and has its kernel write one value too many.
#include <cuda.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>

#include "../../memcheck/programs/require.h"

void fill(CUmodule module) {
  CUfunction function;
  CUdeviceptr values, offset;
  int value = 7;
  REQUIRE(!cuModuleGetFunction(&function, module, "fill"));
  REQUIRE(!cuModuleGetGlobal(&offset, nullptr, module, "offset"));
  REQUIRE(!cuMemcpyHtoD(offset, &value, sizeof value) && !cuMemAlloc(&values, 32 * sizeof value));
  size_t size = sizeof values;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &values, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   CU_LAUNCH_PARAM_END};
  REQUIRE(!cuLaunchKernel(function, 1, 1, 1, 33, 1, 1, 0, nullptr, nullptr, extra));
  REQUIRE(!cuMemcpyDtoH(&(value = 0), values + 31 * sizeof value, sizeof value) && value == 7);
  REQUIRE(!cuMemFree(values) && !cuModuleUnload(module));
}

int main(int count, char** files) {
  REQUIRE(!cuInit(0));
  for (int at = 1; at < count; ++at) {
    CUcontext context;
    CUmodule module;
    REQUIRE(!cuCtxCreate(&context, nullptr, 0, 0));
    REQUIRE(!cuModuleLoad(&module, files[at]));
    fill(module);
    std::ostringstream content;
    content << std::ifstream(files[at]).rdbuf();
    REQUIRE(!cuModuleLoadData(&module, content.str().c_str()));  // the text is gone at once
    fill(module);
#ifdef LINKS
    if (strstr(files[at], ".ptx")) {
      CUlinkState link;
      void* cubin;
      REQUIRE(!cuLinkCreate(0, nullptr, nullptr, &link));
      REQUIRE(!cuLinkAddFile(link, CU_JIT_INPUT_PTX, files[at], 0, nullptr, nullptr));
      REQUIRE(!cuLinkComplete(link, &cubin, nullptr) && !cuModuleLoadData(&module, cubin));
      REQUIRE(!cuLinkDestroy(link));
      fill(module);
    }
#endif
    REQUIRE(!cuCtxDestroy(context));
  }
}
