// The part of OpenCL's API that the launcher uses. It is declared here, and found when first
// called, so that building a library needs neither OpenCL's headers nor its loader.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace instrument::opencl {

using Status = int32_t;
using Platform = struct _cl_platform_id*;
using Device = struct _cl_device_id*;
using Context = struct _cl_context*;
using Queue = struct _cl_command_queue*;
using Buffer = struct _cl_mem*;
using Program = struct _cl_program*;
using Kernel = struct _cl_kernel*;
using Event = struct _cl_event*;

constexpr Status kSuccess = 0, kInvalidArgumentIndex = -49, kInvalidOperation = -59;
constexpr Status kComplete = 0, kRunning = 1;  // of an event; it is negative after a failure
constexpr uint64_t kReadWrite = 1;

enum Query : uint32_t {
  kPlatformVersion = 0x0901,
  kPlatformName = 0x0902,
  kDeviceName = 0x102B,
  kDriverVersion = 0x102D,
  kDevicePlatform = 0x1031,
  kQueueContext = 0x1090,
  kQueueDevice = 0x1091,
  kBufferSize = 0x1102,
  kProgramBuildLog = 0x1183,
  kKernelName = 0x1190,
  kKernelArgumentCount = 0x1191,
  kKernelProgram = 0x1194,
  kEventStatus = 0x11D3,
};

// The function that the program would have called, had this library not come first.
template <class Signature>
class Next;
template <class Result, class... Arguments>
class Next<Result(Arguments...)> {
 public:
  constexpr explicit Next(const char* name) : name_(name) {}

  Result operator()(Arguments... arguments) const {
    void* found = __atomic_load_n(&address_, __ATOMIC_RELAXED);
    if (!found) __atomic_store_n(&address_, found = find(), __ATOMIC_RELAXED);
    return reinterpret_cast<Result (*)(Arguments...)>(found)(arguments...);
  }

 private:
  void* find() const {
    void* found = dlsym(RTLD_NEXT, name_);
    if (void* loader = found ? nullptr : dlopen("libOpenCL.so.1", RTLD_LAZY))
      found = dlsym(loader, name_);
    if (found) return found;
    fprintf(stderr, "instrument: error: no libOpenCL.so.1 that has %s was found\n", name_);
    _Exit(2);
  }

  const char* name_;
  mutable void* address_ = nullptr;
};

template <class Object>
using Ask = Next<Status(Object, uint32_t, size_t, void*, size_t*)>;

inline Ask<Platform> platform_info{"clGetPlatformInfo"};
inline Ask<Device> device_info{"clGetDeviceInfo"};
inline Ask<Queue> queue_info{"clGetCommandQueueInfo"};
inline Ask<Buffer> buffer_info{"clGetMemObjectInfo"};
inline Ask<Kernel> kernel_info{"clGetKernelInfo"};
inline Ask<Event> event_info{"clGetEventInfo"};
inline Next<Status(Program, Device, uint32_t, size_t, void*, size_t*)> build_info{
    "clGetProgramBuildInfo"};

inline Next<Program(Context, uint32_t, const Device*, const size_t*, const unsigned char**, Status*,
                    Status*)>
    program_from_binary{"clCreateProgramWithBinary"};
inline Next<Program(Context, const void*, size_t, Status*)> program_from_il{
    "clCreateProgramWithIL"};
inline Next<Status(Program, uint32_t, const Device*, const char*, void*, void*)> build_program{
    "clBuildProgram"};
inline Next<Status(Program)> retain_program{"clRetainProgram"}, release_program{"clReleaseProgram"};

inline Next<Kernel(Kernel, Status*)> clone_kernel{"clCloneKernel"};
inline Next<Status(Kernel, uint32_t, size_t, const void*)> set_argument{"clSetKernelArg"};
inline Next<Status(Kernel, uint32_t, const void*)> set_svm_argument{"clSetKernelArgSVMPointer"};
inline Next<Status(Queue, Kernel, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t,
                   const Event*, Event*)>
    enqueue_kernel{"clEnqueueNDRangeKernel"};

inline Next<Status(Context)> retain_context{"clRetainContext"};
inline Next<Queue(Context, Device, uint64_t, Status*)> create_queue{"clCreateCommandQueue"};
inline Next<Buffer(Context, uint64_t, size_t, void*, Status*)> create_buffer{"clCreateBuffer"};
inline Next<Status(Queue, Buffer, uint32_t, size_t, size_t, void*, uint32_t, const Event*, Event*)>
    read_buffer{"clEnqueueReadBuffer"}, write_buffer{"clEnqueueWriteBuffer"};
inline Next<void*(Queue, Buffer, uint32_t, uint64_t, size_t, size_t, uint32_t, const Event*, Event*,
                  Status*)>
    map_buffer{"clEnqueueMapBuffer"};
inline Next<Status(uint32_t, const Event*)> wait_for_events{"clWaitForEvents"};
inline Next<Status(Queue)> flush{"clFlush"}, finish{"clFinish"};
inline Next<Status(Event)> retain_event{"clRetainEvent"}, release_event{"clReleaseEvent"};

// Returns the answer to a query, or `otherwise` if the call fails.
template <class Value, class Object>
Value ask(const Ask<Object>& info, Object object, Query query, Value otherwise = {}) {
  Value value;
  return info(object, query, sizeof value, &value, nullptr) == kSuccess ? value : otherwise;
}

template <class Info, class... Objects>
std::string ask_text(const Info& info, Query query, Objects... objects) {
  size_t size = 0;
  if (info(objects..., query, 0, nullptr, &size) != kSuccess) return "";
  std::string text(size, '\0');
  info(objects..., query, size, text.data(), nullptr);
  return text.c_str();
}

}  // namespace instrument::opencl
