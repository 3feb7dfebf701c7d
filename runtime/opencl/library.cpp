// The exports of a library of OpenCL kernels: its program, and those of OpenCL's own calls that
// must know of the tools' state. It is linked ahead of libOpenCL, and passes every call on.
#include <instrument/support.h>

#include <algorithm>
#include <mutex>
#include <sstream>

#include "launches.h"

// instrument/platforms/opencl/build.py defines these.
#define EMBEDDED(name)                         \
  extern "C" const char __instrument_##name[]; \
  extern "C" const uint64_t __instrument_##name##_size
EMBEDDED(table);
EMBEDDED(results);
EMBEDDED(spirv);
EMBEDDED(binary);
EMBEDDED(device);  // the one that the binary is for
EMBEDDED(
    kernels);  // for each that takes the state: its name, a dot, and a letter for each argument

using namespace instrument::opencl;

namespace {

constexpr char kBufferArgument = 'b', kLocalArgument = 'l';
constexpr uint64_t kUnknownSize = ~uint64_t{0};

struct OurKernel {
  std::string name, kinds;
  std::vector<uint64_t> argument_bytes;
};

struct Library {
  std::recursive_mutex mutex;
  std::map<std::string, std::string> kinds;
  std::map<Program, const char*> origins;
  std::map<Kernel, OurKernel> kernels;
  Launches* launches = nullptr;
  bool has_launched_ours = false, has_launched_others = false;
};

Library& library() { return instrument::immortal<Library>(); }

thread_local bool has_seen_finish = false;

void collect_at_end(int is_dying) {
  std::unique_lock lock = instrument::lock_at_end(library().mutex, is_dying);
  if (!lock) return;
  library().launches->collect_at_end(is_dying);
  if (library().has_launched_others && !library().has_launched_ours && !library().kinds.empty())
    instrument_mark_incomplete("the only kernels that ran are not the instrumented ones");
}

void open_module() {
  std::lock_guard lock(library().mutex);
  if (library().launches) return;
  library().launches = new Launches(
      instrument_open_module(__instrument_table, __instrument_table_size, __instrument_results));
  instrument_before_end(collect_at_end);
  std::istringstream words(__instrument_kernels);
  for (std::string word; words >> word;)
    library().kinds[word.substr(0, word.rfind('.'))] = word.substr(word.rfind('.') + 1);
}

Program adopt(Program program, const char* origin) {
  open_module();
  retain_program(program);  // or another program could be given its address
  std::lock_guard lock(library().mutex);
  library().origins[program] = origin;
  return program;
}

// Finds a kernel of ours; null if it is another program's, or has no tools. The library must be
// locked.
OurKernel* find(Kernel kernel) {
  if (!library().origins.count(ask<Program>(kernel_info, kernel, kKernelProgram))) return nullptr;
  std::string name = ask_text(kernel_info, kKernelName, kernel);
  auto kinds = library().kinds.find(name);
  if (kinds == library().kinds.end()) return nullptr;
  OurKernel& ours = library().kernels[kernel];
  if (ours.name != name)
    ours = {name, kinds->second, std::vector<uint64_t>(kinds->second.size(), kUnknownSize)};
  return &ours;
}

// Names a device as instrument/platforms/opencl/sdk.py spells it.
std::string identify(Device device) {
  auto platform = ask<Platform>(device_info, device, kDevicePlatform);
  return ask_text(platform_info, kPlatformName, platform) + "\n" +
         ask_text(platform_info, kPlatformVersion, platform) + "\n" +
         ask_text(device_info, kDeviceName, device) + "\n" +
         ask_text(device_info, kDriverVersion, device);
}

// Builds a program. Returns null, with the compiler's words in `log`, if it does not build.
Program built(Program program, Device device, Status& status, std::string& log) {
  if (status != kSuccess) return nullptr;
  status = build_program(program, 1, &device, "", nullptr, nullptr);
  // Intel's runtime has the builtins of OpenCL C 2.0 and later only if it is asked.
  if (status != kSuccess && !build_program(program, 1, &device, "-cl-std=CL3.0", nullptr, nullptr))
    status = kSuccess;
  if (status == kSuccess) return program;
  log = ask_text(build_info, kProgramBuildLog, program, device);
  release_program(program);
  return nullptr;
}

Program load(Context context, Device device, Status& status) {
  std::string log;
  if (identify(device) == __instrument_device) {
    const auto* binary = reinterpret_cast<const unsigned char*>(__instrument_binary);
    size_t size = __instrument_binary_size;
    Program made = program_from_binary(context, 1, &device, &size, &binary, nullptr, &status);
    if (built(made, device, status, log)) return adopt(made, "binary");
  }
  Program made = program_from_il(context, __instrument_spirv, __instrument_spirv_size, &status);
  if (built(made, device, status, log)) return adopt(made, "SPIR-V");
  open_module();
  std::string reason = "the device '" + ask_text(device_info, kDeviceName, device) +
                       "' took neither the kernels' binary nor their SPIR-V (OpenCL error " +
                       std::to_string(status) + ")";
  instrument_mark_incomplete((log.empty() ? reason : reason + ": " + log).c_str());
  return nullptr;
}

// Returns whether the program's own calls of OpenCL come through this library.
bool is_ahead_of_loader() {
  has_seen_finish = false;
  if (void* first = dlsym(RTLD_DEFAULT, "clFinish"))
    reinterpret_cast<Status (*)(Queue)>(first)(nullptr);
  return has_seen_finish;
}

template <class Set, class Measure>
Status note_argument(Kernel kernel, uint32_t index, Set set, Measure measure) {
  std::lock_guard lock(library().mutex);
  OurKernel* ours = find(kernel);
  if (ours && index >= ours->kinds.size()) return kInvalidArgumentIndex;
  Status status = set();
  if (ours && status == kSuccess) ours->argument_bytes[index] = measure(ours->kinds[index]);
  return status;
}

// Findings are printed before the program can act on a kernel's results, and perhaps die of them.
template <class Result>
Result after_waiting(Result result) {
  std::lock_guard lock(library().mutex);
  if (library().launches) library().launches->collect_finished();
  return result;
}

}  // namespace

extern "C" {

// A library exports these two under its own name.
Program __instrument_program(Context context, Device device, Status* error) {
  Status ignored;
  if (is_ahead_of_loader()) return load(context, device, error ? *error : ignored);
  open_module();
  instrument_mark_incomplete("the kernels cannot run: link their library ahead of -lOpenCL");
  if (error) *error = kInvalidOperation;
  return nullptr;
}

const char* __instrument_origin(Program program) {
  std::lock_guard lock(library().mutex);
  auto found = library().origins.find(program);
  return found == library().origins.end() ? nullptr : found->second;
}

// A program that loads the same build's .spv file by itself needs no change at all.
Program clCreateProgramWithIL(Context context, const void* code, size_t size, Status* error) {
  Program program = program_from_il(context, code, size, error);
  bool is_ours = program && std::string_view(static_cast<const char*>(code), size) ==
                                std::string_view(__instrument_spirv, __instrument_spirv_size);
  return is_ours ? adopt(program, "SPIR-V") : program;
}

Status clSetKernelArg(Kernel kernel, uint32_t index, size_t size, const void* value) {
  auto measure = [&](char kind) -> uint64_t {
    if (kind != kBufferArgument) return kind == kLocalArgument ? size : 0;
    Buffer buffer = value ? *static_cast<const Buffer*>(value) : nullptr;
    return buffer ? ask<size_t>(buffer_info, buffer, kBufferSize, kUnknownSize) : 0;
  };
  return note_argument(
      kernel, index, [&] { return set_argument(kernel, index, size, value); }, measure);
}

Status clSetKernelArgSVMPointer(Kernel kernel, uint32_t index, const void* pointer) {
  return note_argument(
      kernel, index, [&] { return set_svm_argument(kernel, index, pointer); },
      [&](char) { return pointer ? kUnknownSize : 0; });
}

Kernel clCloneKernel(Kernel original, Status* error) {
  std::lock_guard lock(library().mutex);
  Kernel copy = clone_kernel(original, error);
  if (const OurKernel* ours = copy ? find(original) : nullptr) library().kernels[copy] = *ours;
  return copy;
}

Status clGetKernelInfo(Kernel kernel, uint32_t query, size_t size, void* value, size_t* written) {
  Status status = kernel_info(kernel, query, size, value, written);
  if (status != kSuccess || query != kKernelArgumentCount || !value) return status;
  std::lock_guard lock(library().mutex);
  if (const OurKernel* ours = find(kernel)) *static_cast<uint32_t*>(value) = ours->kinds.size();
  return status;
}

Status clEnqueueNDRangeKernel(Queue queue, Kernel kernel, uint32_t dimensions, const size_t* offset,
                              const size_t* global, const size_t* local, uint32_t waits,
                              const Event* wait_list, Event* event) {
  auto pass_on = [&](Event* done) {
    return enqueue_kernel(queue, kernel, dimensions, offset, global, local, waits, wait_list, done);
  };
  std::unique_lock lock(library().mutex);
  const OurKernel* ours = find(kernel);
  (ours ? library().has_launched_ours : library().has_launched_others) = true;
  if (!ours) return lock.unlock(), pass_on(event);
  Launch launch{ours->name, ours->argument_bytes};
  for (uint32_t axis = 0; global && axis < std::min(dimensions, 3u); ++axis) {
    size_t items = launch.group_size[axis] = local ? local[axis] : 0;
    launch.groups[axis] = items ? (global[axis] + items - 1) / items : 0;
  }
  return library().launches->start(queue, std::move(launch), [&](Buffer state, Event* done) {
    Status status = set_argument(kernel, ours->kinds.size(), sizeof state, &state);
    if (status == kSuccess) status = pass_on(done);
    if (status == kSuccess && event) retain_event(*event = *done);
    return status;
  });
}

Status clEnqueueTask(Queue queue, Kernel kernel, uint32_t waits, const Event* wait_list,
                     Event* event) {
  const size_t one = 1;
  return clEnqueueNDRangeKernel(queue, kernel, 1, nullptr, &one, &one, waits, wait_list, event);
}

Status clFinish(Queue queue) {
  has_seen_finish = true;
  return after_waiting(finish(queue));
}

Status clWaitForEvents(uint32_t count, const Event* events) {
  return after_waiting(wait_for_events(count, events));
}

Status clEnqueueReadBuffer(Queue queue, Buffer buffer, uint32_t blocks, size_t start, size_t size,
                           void* to, uint32_t waits, const Event* wait_list, Event* event) {
  return after_waiting(
      read_buffer(queue, buffer, blocks, start, size, to, waits, wait_list, event));
}

void* clEnqueueMapBuffer(Queue queue, Buffer buffer, uint32_t blocks, uint64_t flags, size_t start,
                         size_t size, uint32_t waits, const Event* wait_list, Event* event,
                         Status* error) {
  return after_waiting(
      map_buffer(queue, buffer, blocks, flags, start, size, waits, wait_list, event, error));
}

}  // extern "C"
