// cudaMemcpy and cudaMemset in all their shapes.
#include <instrument/copy_shapes.h>

#include "device.h"
#include "memory.h"
#include "modules.h"
#include "streams.h"

namespace instrument::cpu {
namespace {

bool is_empty(cudaExtent extent) { return !extent.width || !extent.height || !extent.depth; }

Region region_of(cudaPitchedPtr memory, cudaPos position = {}) {
  size_t slice_pitch = memory.pitch * memory.ysize;
  return {static_cast<char*>(memory.ptr) + position.z * slice_pitch + position.y * memory.pitch +
              position.x,
          memory.pitch, slice_pitch};
}

// Returns whether CUDA knows the memory. If it does, the region must lie in one allocation.
bool check_region(const Region& region, cudaExtent extent) {
  require(region.start);
  auto found = find_allocation(region.start);
  if (!found) return false;
  auto span = __uint128_t{extent.depth - 1} * region.slice_pitch +
              __uint128_t{extent.height - 1} * region.row_pitch + extent.width;
  require(span <= found->size && found->holds(region.start, span));
  return true;
}

Copy make_copy(Region to, Region from, cudaExtent extent, cudaMemcpyKind kind) {
  require(static_cast<unsigned>(kind) <= cudaMemcpyDefault, cudaErrorInvalidMemcpyDirection);
  if (is_empty(extent)) return {to, from, {}, false, kind};
  auto has_room = [&](size_t pitch) {
    return extent.width <= pitch || (!pitch && extent.height == 1 && extent.depth == 1);
  };
  require(has_room(to.row_pitch) && has_room(from.row_pitch), cudaErrorInvalidPitchValue);
  bool knows_to = check_region(to, extent), knows_from = check_region(from, extent);
  require(knows_to || (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToDevice));
  require(knows_from || (kind != cudaMemcpyDeviceToHost && kind != cudaMemcpyDeviceToDevice));
  return {to, from, extent, !knows_to || !knows_from, kind};
}

Copy make_2d_copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                  size_t height, cudaMemcpyKind kind) {
  return make_copy({static_cast<char*>(to), to_pitch, 0},
                   {static_cast<char*>(const_cast<void*>(from)), from_pitch, 0}, {width, height, 1},
                   kind);
}

char* symbol_bytes(const void* symbol, size_t offset, size_t bytes) {
  VariableDescriptor variable = find_variable(symbol);
  require(offset <= variable.size && bytes <= variable.size - offset);
  return static_cast<char*>(variable.address) + offset;
}

template <class Make>
cudaError_t enqueue_call(cudaStream_t stream, Make make) {
  return runtime_call([&] { enqueue(stream, make()); });
}

// Makes a batch of copies. None is made unless all are valid.
template <class Make>
cudaError_t batch_call(size_t count, cudaStream_t stream, Make make) {
  return runtime_call([&] {
    require(count && (stream ? stream : default_stream) != cudaStreamLegacy);
    require(!is_capturing(stream), cudaErrorStreamCaptureUnsupported);
    std::vector<Copy> copies;
    while (copies.size() < count) copies.push_back(make(copies.size()));
    for (const Copy& copy : copies) enqueue(stream, copy);
  });
}

template <class Make>
cudaError_t blocking_call(Make make) {
  return runtime_call([&] {
    enqueue(nullptr, make());
    synchronize_stream(nullptr);
  });
}

}  // namespace

Copy make_copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return make_2d_copy(to, bytes, from, bytes, bytes, 1, kind);
}

Copy make_copy(const cudaMemcpy3DParms& request) {
  if (request.srcArray || request.dstArray) unsupported("copies to and from CUDA arrays");
  return make_copy(region_of(request.dstPtr, request.dstPos),
                   region_of(request.srcPtr, request.srcPos), request.extent, request.kind);
}

Copy make_copy_to_symbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                         cudaMemcpyKind kind) {
  require(kind != cudaMemcpyHostToHost && kind != cudaMemcpyDeviceToHost,
          cudaErrorInvalidMemcpyDirection);
  return make_copy(symbol_bytes(symbol, offset, bytes), from, bytes, kind);
}

Copy make_copy_from_symbol(void* to, const void* symbol, size_t bytes, size_t offset,
                           cudaMemcpyKind kind) {
  require(kind != cudaMemcpyHostToHost && kind != cudaMemcpyHostToDevice,
          cudaErrorInvalidMemcpyDirection);
  return make_copy(to, symbol_bytes(symbol, offset, bytes), bytes, kind);
}

Fill make_fill(cudaPitchedPtr to, cudaExtent extent, uint32_t value, uint32_t value_bytes) {
  require(value_bytes == 1 || value_bytes == 2 || value_bytes == 4);
  require(reinterpret_cast<uintptr_t>(to.ptr) % value_bytes == 0);
  if (is_empty(extent)) return {region_of(to), {}, value, value_bytes};
  require((extent.height == 1 || extent.width <= to.pitch) && check_region(region_of(to), extent));
  return {region_of(to), extent, value, value_bytes};
}

}  // namespace instrument::cpu

using namespace instrument::cpu;

extern "C" {

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return blocking_call([&] { return make_copy(to, from, bytes, kind); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return enqueue_call(stream, [&] { return make_copy(to, from, bytes, kind); });
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t height, cudaMemcpyKind kind) {
  return blocking_call(
      [&] { return make_2d_copy(to, to_pitch, from, from_pitch, width, height, kind); });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return enqueue_call(
      stream, [&] { return make_2d_copy(to, to_pitch, from, from_pitch, width, height, kind); });
}

cudaError_t cudaMemcpy3D(const cudaMemcpy3DParms* request) {
  return blocking_call([&] { return make_copy(out(request)); });
}

cudaError_t cudaMemcpy3DAsync(const cudaMemcpy3DParms* request, cudaStream_t stream) {
  return enqueue_call(stream, [&] { return make_copy(out(request)); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream) {
  return enqueue_call(stream, [&] {
    require_device(to_device);
    require_device(from_device);
    return make_copy(to, from, bytes, cudaMemcpyDeviceToDevice);
  });
}

cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device,
                           size_t bytes) {
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, nullptr);
}

cudaError_t cudaMemcpy3DPeerAsync(const cudaMemcpy3DPeerParms* request, cudaStream_t stream) {
  return enqueue_call(stream, [&] {
    require_device(out(request).srcDevice);
    require_device(request->dstDevice);
    return make_copy(instrument::as_3d(*request));
  });
}

cudaError_t cudaMemcpy3DPeer(const cudaMemcpy3DPeerParms* request) {
  return cudaMemcpy3DPeerAsync(request, nullptr);
}

// The attributes are hints, or allow a source to be read later than it is here.
cudaError_t cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* sizes,
                                 size_t count, cudaMemcpyAttributes* attributes, size_t* indices,
                                 size_t attribute_count, cudaStream_t stream) {
  return batch_call(count, stream, [&](size_t at) {
    require(to && from && sizes && attributes && indices && attribute_count);
    return make_copy(to[at], from[at], sizes[at], cudaMemcpyDefault);
  });
}

cudaError_t cudaMemcpy3DBatchAsync(size_t count, cudaMemcpy3DBatchOp* copies,
                                   unsigned long long flags, cudaStream_t stream) {
  return batch_call(count, stream, [&](size_t at) {
    require(copies && !flags);
    return make_copy(instrument::as_3d(copies[at]));
  });
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                               cudaMemcpyKind kind) {
  return blocking_call([&] { return make_copy_to_symbol(symbol, from, bytes, offset, kind); });
}

cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* from, size_t bytes,
                                    size_t offset, cudaMemcpyKind kind, cudaStream_t stream) {
  return enqueue_call(stream,
                      [&] { return make_copy_to_symbol(symbol, from, bytes, offset, kind); });
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset,
                                 cudaMemcpyKind kind) {
  return blocking_call([&] { return make_copy_from_symbol(to, symbol, bytes, offset, kind); });
}

cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* symbol, size_t bytes, size_t offset,
                                      cudaMemcpyKind kind, cudaStream_t stream) {
  return enqueue_call(stream,
                      [&] { return make_copy_from_symbol(to, symbol, bytes, offset, kind); });
}

cudaError_t cudaMemset3DAsync(cudaPitchedPtr to, int value, cudaExtent extent,
                              cudaStream_t stream) {
  return runtime_call([&] {
    Fill fill = make_fill(to, extent, value);
    if (fill.extent.depth < 2 || !is_capturing(stream)) return enqueue(stream, fill);
    fill.extent.depth = 1;  // a graph's node has rows alone
    for (size_t slice = 0; slice < extent.depth; ++slice, fill.to.start += fill.to.slice_pitch)
      enqueue(stream, fill);
  });
}

cudaError_t cudaMemset3D(cudaPitchedPtr to, int value, cudaExtent extent) {
  return cudaMemset3DAsync(to, value, extent, nullptr);
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  return cudaMemset3DAsync({to, pitch, width, height}, value, {width, height, 1}, stream);
}

cudaError_t cudaMemset2D(void* to, size_t pitch, int value, size_t width, size_t height) {
  return cudaMemset2DAsync(to, pitch, value, width, height, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

}  // extern "C"

PER_THREAD_VARIANT(cudaMemcpy, _ptds)
PER_THREAD_VARIANT(cudaMemcpyAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpy2D, _ptds)
PER_THREAD_VARIANT(cudaMemcpy2DAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpy3D, _ptds)
PER_THREAD_VARIANT(cudaMemcpy3DAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpy3DPeer, _ptds)
PER_THREAD_VARIANT(cudaMemcpy3DPeerAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpyBatchAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpy3DBatchAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpyToSymbol, _ptds)
PER_THREAD_VARIANT(cudaMemcpyToSymbolAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemcpyFromSymbol, _ptds)
PER_THREAD_VARIANT(cudaMemcpyFromSymbolAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemset, _ptds)
PER_THREAD_VARIANT(cudaMemsetAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemset2D, _ptds)
PER_THREAD_VARIANT(cudaMemset2DAsync, _ptsz)
PER_THREAD_VARIANT(cudaMemset3D, _ptds)
PER_THREAD_VARIANT(cudaMemset3DAsync, _ptsz)
