// Wrappers of the calls that start kernels, wait for them, or end the context.
#include "runtime.h"

namespace instrument::runtime {

static std::atomic<Tenant*> launcher{nullptr};
Tenant* latest_launcher() { return launcher; }

cudaError_t launch(Event& event, const std::function<cudaError_t()>& call) {
  launcher.store(current_tenant(), std::memory_order_relaxed);
  const Kernel* kernel = find_kernel(event.function);
  if (kernel) {
    event.module = kernel->module;
    event.kernel = kernel->signature.c_str();
    event.symbol = kernel->symbol.c_str();
  }
  const void* function = event.function;  // an observer may swap it
  bind_modules();
  if (kernel && kernel->is_recursive && !is_capturing(event.stream)) make_stack_room();
  if (LoadedModule* hooks = hooks_file(); event.function && hooks && hooks->unit->on_launch) {
    if (Outermost once; once) hooks->unit->on_launch(event.kernel, event.grid, event.block);
  }
  cudaError_t status = dispatch(event, call);
  note_launch(function, status, !status && is_capturing(event.stream));
  collect_late_launch();
  return status;
}

namespace {

Event launch_event(Forward real, const void* function, dim3 grid, dim3 block, void** arguments,
                   size_t shared_bytes, cudaStream_t stream) {
  Event event = make_event(Kind::launch, real, stream, true);
  event.function = function;
  event.grid = grid;
  event.block = block;
  event.arguments = arguments;
  event.shared_bytes = shared_bytes;
  return event;
}

// So that a finding is printed by the time the program learns that its kernel is done.
cudaError_t then_receive(cudaError_t status) {
  receive_messages();
  return status;
}

// A graph's launch does not say which kernels it runs, so they are looked at as they go in.
template <class... Arguments>
cudaError_t put_node(const void* function, Arguments... arguments) {
  Forward real = forward();
  if (const Kernel* kernel = find_kernel(function); kernel && kernel->is_recursive)
    make_stack_room();
  return real(arguments...);
}
const void* kernel_of(const cudaKernelNodeParams* with) { return with ? with->func : nullptr; }
const void* kernel_of(const cudaGraphNodeParams* with) {
  return with && with->type == cudaGraphNodeTypeKernel ? with->kernel.func : nullptr;
}

}  // namespace

extern "C" {

cudaError_t __instrument_launch(const void* function, dim3 grid, dim3 block, void** arguments,
                                size_t shared_bytes, cudaStream_t stream) {
  Forward real = forward();
  Event event = launch_event(real, function, grid, block, arguments, shared_bytes, stream);
  return launch(event, [&] {
    return real(event.function, grid, block, event.arguments, event.shared_bytes, stream);
  });
}

cudaError_t __instrument_launch_ex(const cudaLaunchConfig_t* config, const void* function,
                                   void** arguments) {
  Forward real = forward();
  if (!config) return real(config, function, arguments);
  Event event = launch_event(real, function, config->gridDim, config->blockDim, arguments,
                             config->dynamicSmemBytes, config->stream);
  return launch(event, [&] {
    cudaLaunchConfig_t changed = *config;
    changed.dynamicSmemBytes = event.shared_bytes;
    return real(&changed, event.function, event.arguments);
  });
}

cudaError_t __instrument_graph_launch(cudaGraphExec_t graph, cudaStream_t stream) {
  Forward real = forward();
  Event event = make_event(Kind::launch, real, stream, true);
  event.kernel = "a CUDA graph";
  return launch(event, [&] { return real(graph, stream); });
}

cudaError_t __instrument_graph_add_kernel(cudaGraphNode_t* node, cudaGraph_t graph,
                                          const cudaGraphNode_t* after, size_t count,
                                          const cudaKernelNodeParams* with) {
  return put_node(kernel_of(with), node, graph, after, count, with);
}
cudaError_t __instrument_graph_set_kernel(cudaGraphNode_t node, const cudaKernelNodeParams* with) {
  return put_node(kernel_of(with), node, with);
}
cudaError_t __instrument_graph_update_kernel(cudaGraphExec_t graph, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* with) {
  return put_node(kernel_of(with), graph, node, with);
}
cudaError_t __instrument_graph_add_node(cudaGraphNode_t* node, cudaGraph_t graph,
                                        const cudaGraphNode_t* after,
                                        const cudaGraphEdgeData* edges, size_t count,
                                        cudaGraphNodeParams* with) {
  return put_node(kernel_of(with), node, graph, after, edges, count, with);
}
cudaError_t __instrument_graph_set_node(cudaGraphNode_t node, cudaGraphNodeParams* with) {
  return put_node(kernel_of(with), node, with);
}
cudaError_t __instrument_graph_update_node(cudaGraphExec_t graph, cudaGraphNode_t node,
                                           cudaGraphNodeParams* with) {
  return put_node(kernel_of(with), graph, node, with);
}

cudaError_t __instrument_begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Forward real = forward();
  make_stack_room();
  return real(stream, mode);
}

cudaError_t __instrument_get_function(void** handle, const void* function) {
  Forward real = forward();
  bind_modules();  // the driver can launch through the handle without our seeing it
  make_stack_room();
  cudaError_t status = real(handle, function);
  if (status == cudaSuccess) add_kernel_handle(*handle, function);
  return status;
}

cudaError_t __instrument_device_synchronize() { return then_receive(forward()()); }
cudaError_t __instrument_stream_synchronize(void* stream_or_event) {
  return then_receive(forward()(stream_or_event));
}

cudaError_t __instrument_device_reset() {
  Forward real = forward();
  collect_device(true);
  return real();
}

}  // extern "C"
}  // namespace instrument::runtime
