// Binds the tools' state in a SYCL program. DPC++'s library launches every kernel through the
// Unified Runtime, and those calls come here first.
#include <instrument/launcher.h>
#include <instrument/support.h>
#include <ur_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "imports.h"

extern "C" {
// instrument/platforms/sycl/build.py defines these.
extern const char __instrument_table[], __instrument_results[];
extern const uint64_t __instrument_table_size, __instrument_owner;
void __sycl_register_lib(void* images);
}

namespace {

// A variable in each instrumented device program; instrument/platforms/sycl/platform.py defines it.
struct Binding {
  void* state;
  uint64_t owner;
};
constexpr const char* kBinding = "__instrument_binding";
constexpr size_t kFewEvents = 64;

template <class Value, class Handle, class Name>
Value ask(ur_result_t (*query)(Handle, Name, size_t, void*, size_t*), Handle handle, Name name) {
  Value value{};
  query(handle, name, sizeof value, &value, nullptr);
  return value;
}

template <class Value, class Handle, class Name>
std::vector<Value> ask_list(ur_result_t (*query)(Handle, Name, size_t, void*, size_t*),
                            Handle handle, Name name) {
  size_t bytes = 0;
  query(handle, name, 0, nullptr, &bytes);
  std::vector<Value> values(bytes / sizeof(Value));
  query(handle, name, bytes, values.data(), nullptr);
  return values;
}

std::string name_of(ur_kernel_handle_t kernel) {
  std::vector<char> symbol = ask_list<char>(urKernelGetInfo, kernel, UR_KERNEL_INFO_FUNCTION_NAME);
  symbol.push_back('\0');
  bool is_type = !strncmp(symbol.data(), "_ZTS", 4);
  return is_type ? instrument::demangle_or(symbol.data() + 4, symbol.data()) : symbol.data();
}

// The tools' state for every SYCL device. Whatever it has a handle of is retained for good, so that
// no other object can get that handle.
class Launcher {
 public:
  std::mutex mutex;

  Launcher()
      : module_(instrument_open_module(__instrument_table, __instrument_table_size,
                                       __instrument_results)) {}

  // Readies a kernel for a device. It must not be launched if that fails.
  ur_result_t bind(ur_kernel_handle_t kernel, ur_device_handle_t device) {
    auto program = ask<ur_program_handle_t>(urKernelGetInfo, kernel, UR_KERNEL_INFO_PROGRAM);
    if (programs_.count({program, device})) return UR_RESULT_SUCCESS;
    if (ur_result_t error = bind_program(program, device, kernel)) {
      std::string reason = "the tools' state could not be set up for the kernel " +
                           name_of(kernel) + ": SYCL's error " + std::to_string(error);
      instrument_mark_incomplete(reason.c_str());
      return error;
    }
    urProgramRetain(program);
    programs_.insert({program, device});
    return UR_RESULT_SUCCESS;
  }

  // `enqueue` starts kernels, and gives an event for their end. Nothing waits for them here, since
  // they may themselves be waiting for the host.
  template <class Enqueue>
  ur_result_t launch(ur_event_handle_t* wanted, Enqueue enqueue) {
    bool has_messages = instrument_state_size(module_) > instrument_state_prefix(module_);
    if (has_messages && is_idle()) collect(true);
    ur_event_handle_t event = nullptr;
    if (ur_result_t error = enqueue(&event)) return error;
    if (wanted) urEventRetain(*wanted = event);
    running_.push_back(event);
    if (running_.size() >= tidy_at_) forget_finished();
    if (has_ended_) finish(false);  // a launch from a destructor has no later chance
    return UR_RESULT_SUCCESS;
  }

  void finish(bool is_dying) {
    has_ended_ = true;
    if (running_.empty()) return;  // it may be that the driver is gone
    if (!is_dying)
      for (ur_event_handle_t event : running_)
        if (urEventWait(1, &event)) instrument_mark_incomplete("a kernel failed");
    running_.clear();
    collect(false);
    instrument_flush();
  }

 private:
  struct Place {
    ur_queue_handle_t queue;  // our own, since the program's may be busy
    void* state;
  };

  ur_result_t bind_program(ur_program_handle_t program, ur_device_handle_t device,
                           ur_kernel_handle_t kernel) {
    auto context = ask<ur_context_handle_t>(urProgramGetInfo, program, UR_PROGRAM_INFO_CONTEXT);
    Place& place = places_[{context, device}];
    if (!place.queue) {
      if (ur_result_t error = urQueueCreate(context, device, nullptr, &place.queue)) return error;
      urContextRetain(context);
      // Only now, so that it runs before whatever the driver has left to run at exit.
      instrument_before_end(end);
    }
    Binding binding;
    if (urEnqueueDeviceGlobalVariableRead(place.queue, program, kBinding, true, sizeof binding, 0,
                                          &binding, 0, nullptr, nullptr)) {
      std::string reason = "the kernel " + name_of(kernel) + " ran, but was not instrumented";
      instrument_mark_incomplete(reason.c_str());
      return UR_RESULT_SUCCESS;
    }
    if (binding.owner != __instrument_owner) return UR_RESULT_SUCCESS;
    if (!place.state) {
      if (ur_result_t error = urUSMSharedAlloc(context, device, nullptr, nullptr,
                                               instrument_state_size(module_), &place.state))
        return error;
      instrument_reset_state(module_, nullptr, place.state);
    }
    binding.state = place.state;
    return urEnqueueDeviceGlobalVariableWrite(place.queue, program, kBinding, true, sizeof binding,
                                              0, &binding, 0, nullptr, nullptr);
  }

  static bool has_finished(ur_event_handle_t event) {
    ur_event_status_t status = UR_EVENT_STATUS_QUEUED;
    urEventGetInfo(event, UR_EVENT_INFO_COMMAND_EXECUTION_STATUS, sizeof status, &status, nullptr);
    return status == UR_EVENT_STATUS_COMPLETE;
  }

  // Releases the events of finished launches. The last event is kept, as a sign that there is
  // something to collect.
  void forget_finished() {
    auto release = [](ur_event_handle_t event) {
      return has_finished(event) && !urEventRelease(event);
    };
    running_.erase(std::remove_if(running_.begin(), running_.end() - 1, release),
                   running_.end() - 1);
    tidy_at_ = 2 * running_.size() + kFewEvents;
  }

  bool is_idle() const { return std::all_of(running_.rbegin(), running_.rend(), has_finished); }

  // Counters can wait for the end, but messages take up room.
  void collect(bool only_with_messages) {
    for (auto& [where, place] : places_) {
      if (!place.state || (only_with_messages && instrument_state_used(module_, place.state) ==
                                                     instrument_state_prefix(module_)))
        continue;
      instrument_collect(module_, nullptr, place.state);
      instrument_reset_state(module_, nullptr, place.state);
    }
  }

  static void end(int is_dying);

  instrument_module* module_;
  std::map<std::pair<ur_context_handle_t, ur_device_handle_t>, Place> places_;
  std::set<std::pair<ur_program_handle_t, ur_device_handle_t>> programs_;
  std::vector<ur_event_handle_t> running_;
  size_t tidy_at_ = kFewEvents;
  bool has_ended_ = false;
};

Launcher* const launcher = new Launcher;

void Launcher::end(int is_dying) {
  if (auto lock = instrument::lock_at_end(launcher->mutex, is_dying)) launcher->finish(is_dying);
}

auto* next_launch = urEnqueueKernelLaunch;
auto* next_append = urCommandBufferAppendKernelLaunchExp;
auto* next_graph = urEnqueueCommandBufferExp;

ur_result_t on_launch(ur_queue_handle_t queue, ur_kernel_handle_t kernel, uint32_t dimensions,
                      const size_t* offset, const size_t* items, const size_t* group,
                      uint32_t property_count, const ur_kernel_launch_property_t* properties,
                      uint32_t wait_count, const ur_event_handle_t* waits, ur_event_handle_t* end) {
  std::lock_guard lock(launcher->mutex);
  auto device = ask<ur_device_handle_t>(urQueueGetInfo, queue, UR_QUEUE_INFO_DEVICE);
  if (ur_result_t error = launcher->bind(kernel, device)) return error;
  return launcher->launch(end, [&](ur_event_handle_t* event) {
    return next_launch(queue, kernel, dimensions, offset, items, group, property_count, properties,
                       wait_count, waits, event);
  });
}

// Binds a kernel that goes into a graph, and the others that may later take its place.
template <class... Rest>
ur_result_t on_append(ur_exp_command_buffer_handle_t graph, ur_kernel_handle_t kernel,
                      uint32_t dimensions, const size_t* offset, const size_t* items,
                      const size_t* group, uint32_t other_count, ur_kernel_handle_t* others,
                      Rest... rest) {
  std::lock_guard lock(launcher->mutex);
  std::vector<ur_kernel_handle_t> kernels(others, others + other_count);
  kernels.push_back(kernel);
  for (ur_kernel_handle_t each : kernels) {
    auto program = ask<ur_program_handle_t>(urKernelGetInfo, each, UR_KERNEL_INFO_PROGRAM);
    for (auto device :
         ask_list<ur_device_handle_t>(urProgramGetInfo, program, UR_PROGRAM_INFO_DEVICES))
      if (ur_result_t error = launcher->bind(each, device)) return error;
  }
  return next_append(graph, kernel, dimensions, offset, items, group, other_count, others, rest...);
}

ur_result_t on_graph(ur_queue_handle_t queue, ur_exp_command_buffer_handle_t graph,
                     uint32_t wait_count, const ur_event_handle_t* waits, ur_event_handle_t* end) {
  std::lock_guard lock(launcher->mutex);
  return launcher->launch(end, [&](ur_event_handle_t* event) {
    return next_graph(queue, graph, wait_count, waits, event);
  });
}

template <class Function>
void intercept(const char* name, Function* ours, Function*& next) {
  if (instrument::sycl::redirect(reinterpret_cast<void*>(__sycl_register_lib), name, ours, next))
    return;
  fprintf(stderr,
          "instrument: error: this SYCL library does not call %s, so kernels cannot be "
          "given the tools' state; run with the DPC++ that built the program\n",
          name);
  _exit(2);
}

[[maybe_unused]] const bool is_intercepting = [] {
  intercept("urEnqueueKernelLaunch", on_launch, next_launch);
  intercept<decltype(urCommandBufferAppendKernelLaunchExp)>("urCommandBufferAppendKernelLaunchExp",
                                                            on_append, next_append);
  intercept("urEnqueueCommandBufferExp", on_graph, next_graph);
  return true;
}();

}  // namespace
